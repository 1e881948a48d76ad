"""The validator and the workers that a trainer runs itself.

They take their roles as any node does, but on the trainer's own copy of each policy, and their
calls cross no network. So they work even where the trainer cannot be reached.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from node.compute.launch import Compute
from node.engines.choice import EngineChoice
from node.net.rpc import LocalRoute, RpcClient
from node.net.rpc_queue import AnswerRpc
from node.protocol.envelope import Key
from node.protocol.run import recipe_of
from node.roles.membership import Membership, NodeInfo
from node.roles.self_test import SelfTest
from node.roles.validator import Validator
from node.roles.worker import Worker
from node.runtime.child import Child
from node.runtime.concurrency import background
from node.runtime.status import Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints


@dataclass(frozen=True)
class OwnMember:
    """Its `status` has its name and its role."""

    key: Key
    status: Status
    child: Child[Compute]

    async def run(
        self,
        next_sequence: Callable[[], int],
        swarm: Swarm,
        checkpoints: Checkpoints,
        answer: AnswerRpc,
    ) -> None:
        logging.getLogger(Status.__module__).setLevel(logging.WARNING)  # The log is the trainer's.
        caller, child = (
            RpcClient(swarm.run, self.key, next_sequence, LocalRoute(answer)),
            self.child,
        )

        def metrics() -> dict[str, int]:
            return {"policy": swarm.heads.current.newest.step}

        info = NodeInfo(swarm.run.body.graders, metrics=metrics)
        member = Membership(caller, swarm.heads, self.status, info)
        await member.beat()
        parts = (caller, member, self.status, swarm.heads, checkpoints, swarm.new_assignments())

        def new_role() -> Validator | Worker:
            if "validator" in self.status.roles:
                return Validator(*parts, child.remote.checker)
            test = SelfTest(child, EngineChoice())
            test.passed = True  # The validator has the same engine, on the same machine.
            return Worker(*parts, recipe_of(swarm.run).sampling, child.remote.generator, test)

        async with background(member.keep_beating()):
            while True:
                async with background(new_role().run()):
                    await member.changes.until(lambda: member.must_restart)
                member.must_restart = False
                await asyncio.to_thread(child.restart)
