"""A cheat behaves while it practises, since it would only be turned away there.

The owner tells a daemon which work is practice, but no compute process needs to know. So a cheating
daemon passes it on in files.
"""

import os
from pathlib import Path

from node.protocol.envelope import Signed
from node.protocol.pool import Job, Verdict
from node.protocol.tasks import Assignment
from node.roles.outbox import HeldLease, Outbox
from node.roles.validator import Validator
from sim.cheats.confessions import HOME_VARIABLE

_JOB = "job"


def pass_practice_on() -> None:
    """In the daemon, before it starts."""
    take, check = Outbox.take, Validator._check

    def taking(outbox: Outbox, lease: HeldLease) -> None:
        for slot in lease.slots:
            _mark(f"{lease.step}-{slot}", lease.is_practice)
        take(outbox, lease)

    async def checking(validator: Validator, job: Signed[Job], files: tuple[bytes, ...]) -> Verdict:
        _mark(_JOB, job.body.is_practice)
        return await check(validator, job, files)

    Outbox.take, Validator._check = taking, checking  # type: ignore[assignment, method-assign]


def is_practice(assignment: Assignment | None = None) -> bool:
    """Of a worker's assignment, or else of a validator's present job."""
    name = f"{assignment.step}-{assignment.slot}" if assignment else _JOB
    return HOME_VARIABLE in os.environ and _path(name).exists()


def _mark(name: str, is_set: bool) -> None:
    if is_set:
        _path(name).parent.mkdir(exist_ok=True)
        _path(name).touch()
    else:
        _path(name).unlink(missing_ok=True)


def _path(name: str) -> Path:
    return Path(os.environ[HOME_VARIABLE], "practice", name)
