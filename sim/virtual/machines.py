"""What every machine on the virtual clock does: its heartbeats, its calls, and its downloads."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from node.errors import Refused
from node.protocol.envelope import Key, RunKey, Signed
from node.protocol.findings import Finding
from node.protocol.peer import Hardware, Role
from node.protocol.pool import Heartbeat
from node.protocol.version import PROTOCOL
from sim.clock import Clock, Process
from sim.virtual.oracle import Oracle
from sim.virtual.owner import Hold, VirtualOwner
from sim.virtual.spec import Machines, PoolPlan

T = TypeVar("T")

_LATENCY_SECONDS = 0.04
RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Surroundings:
    plan: PoolPlan
    clock: Clock
    rng: random.Random
    owner: VirtualOwner
    oracle: Oracle
    #: The seconds that the owner's uplink needs for all the copies of one delta.
    broadcast_seconds: float
    beat_seconds: float


@dataclass
class Faults:
    """What `sim.virtual.faults` turns on and off for one machine."""

    is_cut_off: bool = False
    #: Added to the latency, and multiplied with the time of its work.
    delay: float = 0.0
    slowdown: float = 1.0
    #: The chances that a reply is lost, and that a relay sends a call again later.
    loss: float = 0.0
    replay: float = 0.0
    #: Says whether the trainer has crashed between handling one of its calls and saving.
    crash_owner: Callable[[], bool] = lambda: False
    engine_fails: bool = False


class VirtualMachine:
    """By itself, it is a key that only sends heartbeats. `flaw` is what it lies with."""

    role: Role = "inference"

    def __init__(
        self,
        key: Key,
        rates: Machines,
        world: Surroundings,
        flaw: Finding | None = None,
        graders: tuple[str, ...] = ("math", "code"),
        subnet: str = "",
    ) -> None:
        self.key = key.public
        self.flaw = flaw
        self.faults = Faults()
        self._rates = rates
        self._world = world
        self.graders = graders
        self._subnet = subnet
        self._sign = RunKey(key, world.owner.run.digest).sign
        self._sequence = itertools.count().__next__
        self._processes: list[Process[None]] = []
        self._loaded = ""

    @property
    def _lie(self) -> Finding | None:
        """It behaves while it practises."""
        pool = self._world.owner.pipeline.pool
        is_practising = (
            self.flaw and self.key in pool.members and pool.practising(self.key, self.role)
        )
        return None if is_practising else self.flaw

    def start(self) -> None:
        self.stop()
        self._loaded = ""
        self._spawn(self._live())

    def stop(self) -> None:
        for process in self._processes:
            process.close()
        self._processes = []

    def _work(self) -> None:
        """Starts its role's processes, once it has an invite."""

    def _spawn(self, process: Process[None]) -> None:
        self._processes.append(self._world.clock.start(process))

    def _live(self) -> Process[None]:
        yield self._world.rng.random()
        yield from self._beat()
        self._work()
        while True:
            yield self._world.beat_seconds
            yield from self._beat()

    def _beat(self) -> Process[None]:
        owner = self._world.owner
        while True:
            body = Heartbeat(
                self._sequence(),
                "",
                (self.role,),
                self.graders,
                Hardware(1, 1),
                "",
                {},
                PROTOCOL,
            )
            # Unsigned, since a signature would take most of the time of a forecast.
            heartbeat = Signed(b"", owner.run.digest, self.key, body)
            answer = yield from self._call(partial(owner.hear, heartbeat, self._subnet))
            if not isinstance(answer, Refused):
                self._invite = answer.invite
                return
            yield 2.0

    def _call(self, handle: Callable[[], T], size: int = 0) -> Process[T | Refused]:
        """Sends it again until a reply arrives, as `node.net.rpc` does."""
        clock, rng, owner, faults = (
            self._world.clock,
            self._world.rng,
            self._world.owner,
            self.faults,
        )
        while True:
            yield _LATENCY_SECONDS + faults.delay + 8e-6 * size / self._rates.megabits_up
            if owner.is_up and not faults.is_cut_off:
                pipeline, answer = owner.pipeline, self._deliver(handle)
                if faults.replay and rng.random() < faults.replay:
                    steps = rng.random() * rng.choice((0.01, 10))
                    clock.after(
                        steps * self._world.plan.batch_seconds, partial(self._replay, handle)
                    )
                if isinstance(answer, Hold) and answer.is_open:
                    yield answer.answered
                is_saved = owner.is_up and owner.pipeline is pipeline
                yield _LATENCY_SECONDS + faults.delay
                is_lost = faults.is_cut_off or (faults.loss and rng.random() < faults.loss)
                if is_saved and not is_lost:
                    return answer
            yield RETRY_SECONDS

    def _deliver(self, handle: Callable[[], T]) -> T | Refused:
        try:
            return handle()
        except Refused as refusal:
            return refusal
        finally:
            if not self.faults.crash_owner():
                self._world.owner.save()

    def _replay(self, handle: Callable[[], object]) -> None:
        if self._world.owner.is_up:
            self._deliver(handle)

    def _load(self, manifest: str) -> Process[None]:
        """Every machine has the first policy, and fetches each delta as soon as it is out."""
        world, work = self._world, self._world.plan.work
        if manifest != self._loaded:
            if published := world.owner.published[manifest]:
                own = 8e-6 * 2 * work.parameters * work.delta_share / self._rates.megabits_down
                yield max(0.0, published + max(own, world.broadcast_seconds) - world.clock.now)
            yield self._rates.load_seconds
            self._loaded = manifest

    def _seconds_for(self, tokens: float) -> float:
        return tokens / self._rates.tokens_per_second * self.faults.slowdown
