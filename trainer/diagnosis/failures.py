"""The diagnoses of what breaks on the trainer's own machine, and of the ways that a run ends."""

import asyncio

from msgspec.structs import replace

from node import commands
from node.errors import DiskFull, cause_of
from node.protocol.diagnosis import Cause, Diagnosis
from node.runtime.child import ChildFailed

_LESS_MEMORY = "lower training.micro_batch_tokens or --max-memory"


def disk_full(error: DiskFull) -> Diagnosis:
    return Diagnosis(
        Cause.DISK_FULL,
        "alarm",
        "The trainer's disk is full, so the run stands still.",
        details=(_sentence(str(error)),),
        remedy="Make room, and it goes on by itself. A stop would give up what is not yet saved.",
    )


def child_crashed(cause: str, crashes: int) -> Diagnosis:
    return Diagnosis(
        Cause.CHILD_CRASHED,
        "alarm",
        "A child process of the trainer has crashed, and is started anew.",
        {"crashes": crashes},
        (_sentence(cause),),
        f"If it happens again, free some memory, or {_LESS_MEMORY}.",
    )


def learner_crashed(cause: str) -> Diagnosis:
    return _to_resume(
        Diagnosis(
            Cause.LEARNER_CRASHED,
            "alarm",
            "The learner has crashed, so the trainer ends.",
            details=(_sentence(cause),),
            remedy=f"If it lacked memory, {_LESS_MEMORY}. ",
        )
    )


def reward_failing(cause: str) -> Diagnosis:
    return Diagnosis(
        Cause.REWARD_FAILING,
        "alarm",
        "The owner's reward fails on every group, so none can be trained on.",
        details=(_sentence(cause),),
        remedy="Mend the function, or the service that it calls. The run keeps trying meanwhile.",
    )


def ending_of(error: BaseException) -> Diagnosis:
    """Of a trainer that this exception has ended. A signal to stop cancels it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, asyncio.CancelledError):
        return _to_resume(Diagnosis(Cause.STOPPED, "waiting", "The trainer was stopped."))
    details = (_sentence(cause_of(error)),)
    if isinstance(error, ChildFailed):
        return learner_crashed(cause_of(error))
    if isinstance(error, DiskFull) or isinstance(error.__cause__, DiskFull):
        summary = "The trainer ended, as its disk was full."
        return _to_resume(Diagnosis(Cause.DISK_FULL, "alarm", summary, {}, details, "Make room. "))
    return Diagnosis(Cause.FAILED, "alarm", "The trainer ended with an error.", details=details)


def _to_resume(diagnosis: Diagnosis) -> Diagnosis:
    command = commands.start_again()
    advice = f"Start it again to resume from the last save{':' if command else '.'}"
    return replace(diagnosis, remedy=diagnosis.remedy + advice, command=command)


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."
