"""The validator role as any node runs it, but on the trainer's own copy of each policy."""

import asyncio
import logging
from collections.abc import Callable

from node.compute.launch import Compute
from node.net.call_queue import Answer
from node.net.calls import Caller, LocalCarrier
from node.protocol.envelope import Key
from node.roles.membership import Introduction, Membership
from node.roles.validator import Validator
from node.runtime.child import Child
from node.runtime.concurrency import background
from node.runtime.status import Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints


async def run_own_validator(
    key: Key,
    next_sequence: Callable[[], int],
    swarm: Swarm,
    checkpoints: Checkpoints,
    answer: Answer,
    child: Child[Compute],
    status: Status,
) -> None:
    logging.getLogger(Status.__module__).setLevel(logging.WARNING)  # The log is the trainer's.
    caller = Caller(swarm.run, key, next_sequence, LocalCarrier(answer))

    def metrics() -> dict[str, int]:
        return {"policy": swarm.heads.current.newest.step}

    introduction = Introduction(swarm.run.body.graders, metrics=metrics)
    member = Membership(caller, swarm.heads, status, introduction)
    await member.beat()
    async with background(member.keep_beating()):
        parts = (caller, member, status, swarm.heads, checkpoints, swarm.new_assignments())
        while True:
            async with background(Validator(*parts, child.remote.checker).run()):
                await member.changes.until(lambda: member.must_restart)
            member.must_restart = False
            await asyncio.to_thread(child.restart)
