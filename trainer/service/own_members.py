"""The validator and the workers that a trainer runs itself.

They take their roles as any node does, but on the trainer's own copy of each policy, and their
calls cross no network. So they work even where the trainer cannot be reached.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from node.compute.sharing import ComputeUser
from node.net.rpc import LocalRoute, RpcClient
from node.net.rpc_queue import AnswerRpc
from node.proof.group_files import GroupFiles
from node.protocol.envelope import Key
from node.protocol.run import recipe_of
from node.roles.membership import Membership, NodeInfo
from node.roles.validator import Validator
from node.roles.worker import Worker
from node.runtime.concurrency import background
from node.runtime.status import Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints


@dataclass(frozen=True)
class OwnMember:
    """A validator or a worker in the trainer's daemon. Its `status` has its name and its role."""

    key: Key
    status: Status
    user: ComputeUser

    async def run(
        self,
        next_sequence: Callable[[], int],
        swarm: Swarm,
        checkpoints: Checkpoints,
        answer: AnswerRpc,
    ) -> None:
        logging.getLogger(Status.__module__).setLevel(logging.WARNING)  # The log is the trainer's.
        caller = RpcClient(swarm.run, self.key, next_sequence, LocalRoute(answer))
        heads, status, user = swarm.heads, self.status, self.user

        def metrics() -> dict[str, int]:
            return {"policy": heads.current.newest.step}

        member = Membership(
            caller, heads, status, NodeInfo(swarm.run.body.graders, metrics=metrics)
        )
        await member.beat()
        assignments = swarm.new_assignments()

        def new_role() -> Validator | Worker:
            if "validator" in status.roles:
                return Validator(caller, member, status, heads, checkpoints, assignments, user)
            # It needs no self-test, since its groups are not checked.
            files, generator = GroupFiles(recipe_of(swarm.run)), user.compute.generator
            return Worker(caller, member, status, heads, checkpoints, assignments, files, generator)

        async with background(member.keep_beating()):
            while True:
                async with background(new_role().run()):
                    await member.changes.until(lambda: member.must_restart)
                member.must_restart = False
                await asyncio.to_thread(user.restart)
