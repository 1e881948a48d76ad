"""A volunteer's machine on the virtual clock. It runs the real `Membership` and the real role."""

import asyncio
import itertools
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from node.errors import UserError
from node.net.heads import Heads
from node.net.rpc import Route, RpcClient
from node.protocol.envelope import Key
from node.protocol.findings import Finding
from node.protocol.peer import Role, Roles
from node.roles.gradient_worker import GradientWorker
from node.roles.membership import Membership, NodeInfo
from node.roles.validator import Validator
from node.roles.worker import Worker
from node.runtime.concurrency import background, task_group
from node.runtime.status import Status
from sim.virtual.compute import (
    HoardingGenerator,
    VirtualChecker,
    VirtualCheckpoints,
    VirtualGenerator,
)
from sim.virtual.device import Device
from sim.virtual.gradients import VirtualGradients
from sim.virtual.lines import Line, relayed_route
from sim.virtual.spec import Machines

if TYPE_CHECKING:
    from sim.virtual.world import World

#: A hoarder comes to take leases and fill none. A silent key only sends heartbeats, as a worker.
Behaviour = Literal["worker", "validator", "friend", "hoarder", "silent"]
_ROLES: dict[Behaviour, Roles] = {"validator": ("validator",), "friend": ("inference", "validator")}


@dataclass(frozen=True)
class MachineSpec:
    """Who a machine is. `flaw` is what it lies with, once it has passed its practice."""

    key: Key
    behaviour: Behaviour
    rates: Machines
    flaw: Finding | None = None
    subnet: str = ""
    #: What a friend's broken card multiplies its gradients by.
    error: float = 1.0
    #: Whether it runs in the trainer's daemon, on the owner's device.
    is_own: bool = False


class VirtualMachine:
    """A node that can be killed and started again. Only its key and its counter outlive that."""

    def __init__(self, spec: MachineSpec, world: "World") -> None:
        self.key = spec.key.public
        self.roles = _ROLES.get(spec.behaviour, ("inference",))
        self.role: Role = self.roles[0]
        self.graders: tuple[str, ...] = world.run.body.graders
        self.device = world.home.device if spec.is_own else Device(spec.rates, self._flaw)
        self.line = Line(
            rates=spec.rates,
            subnet=spec.subnet,
            trainer=lambda: world.trainer,
            rng=world.rng,
            spawn=world.spawn,
            replay_seconds=10 * world.plan.batch_seconds,
        )
        if spec.behaviour == "friend":
            self.line.to_owner, self.line.from_owner = world.to_owner, world.from_owner
        self.heads = Heads(world.run, is_listed=True)
        self._spec = spec
        self._world = world
        self._next_sequence = itertools.count().__next__
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self.stop()
        if not self._spec.is_own:
            self.device.restart()
        self._task = self._world.spawn(self._live())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _live(self) -> None:
        """Work until it is slashed or turned away, as a daemon does."""
        world = self._world
        status = Status(self.key, "", roles=self.roles)
        caller = RpcClient(world.run, self._spec.key, self._next_sequence, self._route(status))
        member = Membership(caller, self.heads, status, NodeInfo(self.graders))
        await asyncio.sleep(world.rng.random())
        with suppress(UserError):
            await member.beat()
            beating = member.keep_beating(world.heartbeat_seconds)
            async with background(beating, self._work(caller, member, status)):
                await member.changes.until(lambda: status.slashed)

    async def _work(self, caller: RpcClient, member: Membership, status: Status) -> None:
        world, heads, behaviour = self._world, self.heads, self._spec.behaviour
        seconds = 0.0 if self._spec.is_own else world.download_seconds(self._spec.rates)
        checkpoints = VirtualCheckpoints(world.home.published, seconds)
        common = (caller, member, status, heads, checkpoints, world.assignments)
        async with task_group() as group:
            if "validator" in self.roles:
                group.create_task(
                    Validator(*common, VirtualChecker(self.device, world.files)).run()
                )
            if "inference" in self.roles and behaviour != "silent":
                new_generator = HoardingGenerator if behaviour == "hoarder" else VirtualGenerator
                generator = new_generator(world.plan, self.device, world.rng, world.oracle)
                group.create_task(Worker(*common, world.files, generator).run())
            files = world.gradient_files
            if behaviour == "friend" and files.can_travel:
                device = VirtualGradients(world.plan, self.device, self._spec.error)
                role = GradientWorker(
                    caller, status, heads, checkpoints, files, device, nullcontext
                )
                group.create_task(role.run())

    def _route(self, status: Status) -> Route:
        """The real hedged route where the run has relays, and otherwise straight down its line."""
        world = self._world
        if not world.relays or self._spec.is_own:
            return self.line
        return relayed_route(self.key, world.run, self.line, world.relays, status)

    def _flaw(self) -> Finding | None:
        """It behaves while it practises, since it would only be turned away there."""
        pool = self._world.trainer.pipeline.pool
        if self._spec.flaw and self.key in pool.members and pool.practising(self.key, self.role):
            return None
        return self._spec.flaw
