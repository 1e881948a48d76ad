"""Runs a node's roles together, and keeps its compute process from one set of roles to the next."""

import asyncio
from typing import TYPE_CHECKING

from node.engines.choice import EngineChoice
from node.net.server import Server
from node.protocol.peer import Roles
from node.rewards.abilities import Abilities
from node.roles.inference import Inference
from node.roles.membership import Membership
from node.roles.relay import Relay
from node.roles.validator import Validator
from node.runtime.child import Child, ChildFailed
from node.runtime.concurrency import background
from node.runtime.progress import log_progress
from node.transfer.checkpoints import Checkpoints

if TYPE_CHECKING:
    from node.compute.checker import Compute

# The volunteer's own programs come first.
_NICE = 10
# Policies kept whole beside the base: the one in use, and the one that a reopened step asks for.
_SPARE_POLICIES = 2


class Crew:
    def __init__(
        self,
        server: Server,
        member: Membership,
        factory: str,
        engine: EngineChoice,
        abilities: Abilities,
    ) -> None:
        self._server = server
        self._member = member
        self._engine = engine
        self._factory = factory
        self._abilities = abilities
        self._checkpoints = Checkpoints(member.swarm, _SPARE_POLICIES, log_progress())
        self._child: Child[Compute] | None = None
        self._role = ""

    def dismiss(self) -> None:
        self._checkpoints.rest()
        if self._child:
            self._child.close()
            self._child = None

    async def work(self, roles: Roles) -> None:
        """The first role leads; `relay` may go beside it."""
        member, lead = self._member, roles[0]
        if lead != self._role:
            self.dismiss()  # The engines of the two roles would not both fit a GPU.
        self._role, self._checkpoints.is_frugal = lead, lead == "relay"
        relay = Relay(self._server) if "relay" in roles else None
        if member.swarm.run.body.members_only or lead == "relay":
            await member.beat()
        helpers = [relay.run(member, leads=lead == "relay")] if relay else []
        async with background(self._checkpoints.keep_up(), *helpers):
            if lead == "relay":
                await member.keep_beating()
            # The owner counts on a member from its first heartbeat, so be able to work by then.
            child = await self._warm_child()
            await member.beat()
            async with background(member.keep_beating()):
                if lead == "inference":
                    await Inference(member, self._checkpoints, child, self._engine).run()
                await Validator(member, self._checkpoints, child.remote).run()

    async def _warm_child(self) -> "Child[Compute]":
        status = self._member.status
        arguments = (self._member.swarm.recipe, self._engine, self._abilities)
        child = self._child = self._child or Child(self._factory, *arguments, nice=_NICE)
        status.doing("starting the engine")
        while True:
            try:
                await asyncio.to_thread(child.remote.warm_up)
                return child
            except ChildFailed as error:
                status.doing(f"waiting to start the engine again: {error}")
                await asyncio.sleep(5.0)
