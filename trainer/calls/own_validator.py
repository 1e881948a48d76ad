"""The validator role as any node runs it, but on the trainer's own copy of each policy."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from node.net.call_queue import Answer
from node.net.calls import Caller, LocalCarrier
from node.protocol.envelope import Key
from node.roles.membership import Introduction, Membership
from node.roles.validator import Validator
from node.runtime.concurrency import background
from node.runtime.status import Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints

if TYPE_CHECKING:
    from node.compute.checker import Checker

OWN_VALIDATOR = "own-validator"


async def run_own_validator(
    key: Key,
    next_sequence: Callable[[], int],
    swarm: Swarm,
    checkpoints: Checkpoints,
    answer: Answer,
    checker: "Checker",
) -> None:
    status = Status(key.public, OWN_VALIDATOR, roles=("validator",))
    logging.getLogger(Status.__module__).setLevel(logging.WARNING)  # The log is the trainer's.
    caller = Caller(swarm.run, key, next_sequence, LocalCarrier(answer))

    def metrics() -> dict[str, int]:
        return {"policy": swarm.heads.current.newest.step}

    introduction = Introduction(swarm.run.body.graders, metrics=metrics)
    member = Membership(caller, swarm.heads, status, introduction)
    await member.beat()
    async with background(member.keep_beating()):
        parts = (caller, member, status, swarm.heads, checkpoints, swarm.new_assignments())
        await Validator(*parts, checker).run()
