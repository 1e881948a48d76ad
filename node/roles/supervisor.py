"""Builds and runs a node's roles, and keeps its compute process when they change."""

import asyncio
import logging
from dataclasses import dataclass, replace
from functools import cached_property

from node.compute.gradient_files import GradientFiles
from node.compute.launch import Compute, StartCompute
from node.compute.sharing import ComputeUser, Priority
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
from node.roles.gradient_worker import GradientWorker
from node.roles.interfaces import ActivityLine, GroupChecker
from node.roles.membership import Membership
from node.roles.relay import mirror_tasks, report_relaying
from node.roles.self_test import SelfTest
from node.roles.validator import Validator
from node.roles.worker import Worker
from node.runtime.child import START_TRIES, CannotStart, Child, ChildFailed
from node.runtime.concurrency import background, task_group
from node.runtime.status import Activity, SideLine, Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints

log = logging.getLogger(__name__)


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
        self._engine = work.engine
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
        self._status.phase = "ready" if lead == "relay" else "starting"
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
        child = await self._ready_child(role)
        self._status.phase = "ready"
        await member.beat()
        if member.is_certified and self._engine.falls_back and self._files.can_travel:
            log.info("generating with torch, whose copy of the model can train too")
            self._engine = replace(self._engine, name="torch", falls_back=False)
            self.dismiss()
            child = await self._ready_child(role)
        async with background(member.keep_beating()):
            if role == "validator":
                return await self._validator(self._status, child.remote.checker).run()
            worker = Worker(
                self._caller,
                member,
                self._status,
                swarm.heads,
                self._checkpoints,
                swarm.new_assignments(),
                GroupFiles(recipe_of(swarm.run)),
                _user(child, Priority.GENERATING).compute.generator,
                SelfTest(child, self._engine),
            )
            async with background(self._as_certified(child)):
                return await worker.run()

    async def _as_certified(self, child: Child[Compute]) -> None:
        """Once the owner has certified it, a worker's device does the other kinds of job too."""
        member, status = self._member, self._status
        await member.changes.until(lambda: member.is_certified)
        if self._engine.name == "vllm":
            log.info("this node only generates, as vLLM's copy of the model can do nothing else")
            return
        async with task_group() as group:
            if self._files.can_travel:
                user = _user(child, Priority.GRADIENT)
                gradient_worker = GradientWorker(
                    self._caller,
                    SideLine(status),
                    self._swarm.heads,
                    self._checkpoints,
                    self._files,
                    user.compute.gradients,
                    user.claim,
                )
                group.create_task(gradient_worker.run())
            if self._work.role is None:
                status.roles = (*status.roles, "validator")
                status.why = "the owner has certified it"
                await member.beat()
                checker = _user(child, Priority.CHECKING)
                group.create_task(self._validator(SideLine(status), checker).run())

    def _validator(self, status: ActivityLine, checker: GroupChecker) -> Validator:
        swarm = self._swarm
        return Validator(
            self._caller,
            self._member,
            status,
            swarm.heads,
            self._checkpoints,
            swarm.new_assignments(),
            checker,
        )

    @cached_property
    def _files(self) -> GradientFiles:
        return GradientFiles(recipe_of(self._swarm.run))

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
                self._engine,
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


def _user(child: Child[Compute], priority: Priority) -> ComputeUser:
    return ComputeUser.of(child, lambda compute: compute, priority)
