"""Builds and runs a node's roles, and keeps its compute process when they change."""

import asyncio
from dataclasses import dataclass

from node.compute.launch import Compute, StartCompute
from node.engines.choice import EngineChoice
from node.environments.cases import check_env
from node.errors import Refused, Unavailable
from node.net.rpc import RpcClient
from node.net.rpc_queue import RpcQueue
from node.proof.group_files import GroupFiles
from node.protocol.assignments import Assignments
from node.protocol.peer import Role, Roles
from node.protocol.run import Source, recipe_of
from node.protocol.tasks import Index
from node.rewards.capabilities import Capabilities
from node.rewards.cases import check_reward
from node.roles.membership import Membership
from node.roles.relay import mirror_tasks, report_relaying
from node.roles.self_test import SelfTest
from node.roles.validator import Validator
from node.roles.worker import Worker
from node.runtime.child import START_TRIES, CannotStart, Child, ChildFailed
from node.runtime.concurrency import background
from node.runtime.status import Activity, Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints


@dataclass(frozen=True)
class WorkSettings:
    """What the user has asked of a node. `role` is None for auto."""

    role: Role | None
    run_id: str | None
    engine: EngineChoice
    capabilities: Capabilities
    shares_log: bool
    start_compute: StartCompute


class Supervisor:
    """Runs the roles that a node has been given in one run, with the compute process they need."""

    def __init__(
        self,
        work: WorkSettings,
        swarm: Swarm,
        checkpoints: Checkpoints,
        caller: RpcClient,
        member: Membership,
        status: Status,
        rpc_queue: RpcQueue,
    ) -> None:
        self._work = work
        self._swarm = swarm
        self._checkpoints = checkpoints
        self._caller = caller
        self._member = member
        self._status = status
        self._rpc_queue = rpc_queue
        self._child: Child[Compute] | None = None
        self._lead: Role | None = None
        self._conforming: set[Source] = set()

    def dismiss(self) -> None:
        self._checkpoints.rest()
        if self._child:
            self._child.close()
            self._child = None

    async def run(self, roles: Roles) -> None:
        """The first role leads; `relay` may go beside it."""
        swarm = self._swarm
        member = self._member
        lead = roles[0]
        if lead != self._lead:
            self.dismiss()  # The engines of the two roles would not both fit a GPU.
        self._lead = lead
        self._checkpoints.is_frugal = lead == "relay"
        if swarm.run.body.members_only or lead == "relay":
            await member.beat()
        beside = [self._checkpoints.keep_up()]
        if "relay" in roles and swarm.run.body.recipe:
            beside.append(mirror_tasks(swarm.heads, swarm.new_assignments(), swarm.store.has))
        if lead == "relay":
            beside.append(report_relaying(self._status, swarm.heads, self._rpc_queue))
        async with background(*beside):
            if lead == "relay":
                await member.keep_beating()
            else:
                await self._compute(lead)

    async def _compute(self, role: Role) -> None:
        swarm = self._swarm
        member = self._member
        await self._check_plugins()
        # The owner counts on a member from its first heartbeat, so be able to work by then.
        child = await self._ready_child(role)
        await member.beat()
        async with background(member.keep_beating()):
            if role == "inference":
                await Worker(
                    self._caller,
                    member,
                    self._status,
                    swarm.heads,
                    self._checkpoints,
                    swarm.new_assignments(),
                    GroupFiles(recipe_of(swarm.run)),
                    child.remote.generator,
                    SelfTest(child, self._work.engine),
                ).run()
            else:
                await Validator(
                    self._caller,
                    member,
                    self._status,
                    swarm.heads,
                    self._checkpoints,
                    swarm.new_assignments(),
                    child.remote.checker,
                ).run()

    async def _check_plugins(self) -> None:
        """Raises `UserError` if this node's copy of one is not the owner's."""
        assignments = self._swarm.new_assignments()
        for source in self._swarm.run.body.sources:
            plugin = self._work.capabilities.environment(source.reward)
            if plugin and source not in self._conforming:
                what = "environment" if source.has_environment else "reward"
                self._status.doing(Activity("working", f"trying the {what} {plugin.name}"))
                await self._swarm.heads.first()
                index = await self._index(assignments, source)
                if index.conformance:
                    check = check_env if source.has_environment else check_reward
                    await asyncio.to_thread(check, plugin, index.conformance)
                self._conforming.add(source)

    async def _index(self, assignments: Assignments, source: Source) -> Index:
        while True:
            try:
                return await assignments.index(source)
            except (Unavailable, Refused) as error:
                self._status.doing(Activity("stuck", f"waiting for the run's tasks: {error}"))
                await asyncio.sleep(2.0)

    async def _ready_child(self, role: Role) -> Child[Compute]:
        work = self._work
        if self._child is None:
            self._child = Child(
                work.start_compute,
                recipe_of(self._swarm.run),
                work.engine,
                work.capabilities,
                spins=role == "inference",
            )
        child = self._child
        self._status.doing(Activity("working", "starting the engine"))
        failures = 0
        while True:
            try:
                await asyncio.to_thread(child.wait_until_ready)
                return child
            except ChildFailed as error:
                failures += 1
                if failures >= START_TRIES:
                    raise CannotStart(error) from error
                self._status.doing(Activity("stuck", f"waiting to start the engine again: {error}"))
                await asyncio.sleep(5.0)
