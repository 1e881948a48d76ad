"""Why keys were slashed and groups dropped, in words for the owner."""

from collections.abc import Callable
from typing import Any

from node.protocol.findings import Check
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool

_MOST = 50
_MEANINGS = {
    Check.ASSIGNMENT: "It answered another prompt than the one that it was given.",
    Check.TERMINATION: "An answer ended in a place where the model could not have ended it.",
    Check.TOPLOC: "Its proofs do not match this policy, so it ran other weights or another prompt.",
    Check.SAMPLING: "An answer has tokens that the model would not have drawn with its seed.",
    Check.REWARD: "It claimed another reward than the grader gives.",
    Check.REGRADING: "It claimed a higher reward than the grader gives.",
    Check.ENVIRONMENT: (
        "Its episodes differ from what the environment gives when they are replayed."
    ),
    Check.ENVIRONMENT_FAILED: "The environment hung, crashed or raised.",
    Check.GRADING_FAILED: "A reward function failed, or a machine gave a grader no time or memory.",
    Check.UNREPEATABLE: "The environment gave the validator two different results.",
    Check.USERS_CODE: "A plug-in gave the worker and the validator different results.",
    Check.GRADER_VERSION: "The worker and the validator have different versions of the graders.",
    Check.HISTORY: "It rounds unlike the earlier groups of its key.",
    Check.ROUNDING: "It rounds unlike the validator's device, which is held against nobody.",
    Check.ROUTING: "A mixture of experts took another route, which may be only rounding.",
    Check.WITNESS: "As a validator, it could not show that it had run the model.",
    Check.FALSE_APPROVAL: "As a validator, it approved a forged group.",
    Check.FALSE_ACCUSATION: "As a validator, it accused a sound group.",
}


def rejections(pool: Pool, replay: Callable[[Member], str | None]) -> list[dict[str, Any]]:
    """The slashed keys, and then each other key's failed practice or last dropped group."""
    found = [(member, told) for member in pool.members.values() if (told := _rejection(member))]
    found.sort(key=lambda each: not each[0].slashed)
    return [
        {"name": member.heartbeat.name, "key": member.invite.key}
        | told
        | {"command": replay(member)}
        for member, told in found[:_MOST]
    ]


def _rejection(member: Member) -> dict[str, str] | None:
    if member.slashed:
        meaning = _meaning(member.slashed_for) if member.evidence else "You banned it."
        if member.evidence and member.slashed_in_sequence:
            meaning = f"Too many of its groups were in doubt. The last: {meaning}"
        return {"outcome": "slashed", "meaning": meaning, "reason": member.slashed}
    if member.failures:
        reason = member.failures[-1].failure
        return {"outcome": "dropped", "meaning": "It failed its practice.", "reason": reason}
    for receipt in reversed(member.receipts.values()):
        if receipt.outcome == "inconclusive":
            meaning = _meaning(receipt.check)
            return {"outcome": "dropped", "meaning": meaning, "reason": receipt.reason}
    return None


def _meaning(check: Check) -> str:
    return _MEANINGS.get(check, "It failed a check.")
