"""Seeded schedules of faults, and what must hold at the end of a run whatever they were.

A schedule adds dishonest and useless keys to a plan, and brings crashes, delays and partitions on
everyone for a time. After that, the run must end by itself.
"""

import dataclasses
import itertools
import logging
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import cast

from msgspec.structs import replace

from node.protocol.fields import short
from node.protocol.findings import Check, Finding
from node.protocol.ledger import verify_chain
from sim.virtual.forecast import pace_of
from sim.virtual.groups import PlannedGroup
from sim.virtual.machines import Faults, VirtualMachine
from sim.virtual.roles import Hoarder, VirtualValidator, VirtualWorker
from sim.virtual.spec import Machines, PoolPlan
from sim.virtual.world import PoolWorld

_FRAUD, _MARGINAL = Finding("fraud", Check.SAMPLING), Finding("inconclusive", Check.TOPLOC)
_UNDERSTATED = Finding("inconclusive", Check.REWARD)
_SUBNET = "203.0.113.0/24"
_MAX_STEPS = 12
# A run has hung if, once the faults are over, it takes this many times as long as one with none.
_PATIENCE = 10


log = logging.getLogger(__name__)


class FaultSchedule:
    """`calm` is the seconds that the run takes with no faults."""

    def __init__(self, plan: PoolPlan, seed: int, calm: float) -> None:
        self._rng = rng = random.Random(seed)
        self._calm = calm
        self.world = PoolWorld(_varied(plan, rng), seed)
        self.honest = list(self.world.machines)
        self._strangers: list[VirtualMachine] = []
        if rng.random() < 0.3:
            for validator in (each for each in self.honest if each.role == "validator"):
                validator.graders = ("math",)
        self._add_strangers()
        for _ in range(rng.randint(1, 12)):
            self._add_fault()

    def run(self) -> list[str]:
        """What went wrong."""
        try:
            self.world.run((1 + _PATIENCE) * self._calm)
        except Exception as error:  # A bug is what is looked for, and its seed must not be lost.
            log.exception("the trainer has raised")
            return [f"crash: {error!r}"]
        owner, honest = self.world.owner, {machine.key for machine in self.honest}
        if owner.ending != "done":
            return [f"hang: {owner.pipeline.steps.activity}", *_wronged(self.world, honest)]
        return list(violations(self.world, honest))

    def _add_strangers(self) -> None:
        rng, plan = self._rng, self.world.plan
        worker, validator = rng.choice(plan.workers), rng.choice(plan.validators)
        kinds: list[tuple[type[VirtualMachine], Machines, Finding | None, bool]] = [
            (VirtualWorker, worker, None, True),
            (VirtualWorker, worker, None, True),
            (VirtualValidator, validator, None, True),
            (VirtualWorker, worker, rng.choice((_FRAUD, _MARGINAL, _UNDERSTATED)), False),
            (VirtualValidator, validator, rng.choice((_FRAUD, Finding("accepted"))), False),
            (Hoarder, worker, None, True),
            *[(VirtualMachine, worker, None, True)] * 8,
        ]
        for kind, rates, flaw, is_honest in rng.sample(kinds, rng.randint(0, len(kinds))):
            graders = rng.choice((("math",), ("math", "code")))
            machine = kind(
                self.world.new_key(), rates, self.world.surroundings, flaw, graders, _SUBNET
            )
            self.honest += [machine] * is_honest
            self.world.clock.after(rng.uniform(0, self._calm / 2), machine.start)
            if rng.random() < 0.3:
                self.world.clock.after(rng.uniform(self._calm / 2, self._calm), machine.stop)
            self._strangers.append(machine)

    def _add_fault(self) -> None:
        rng, clock = self._rng, self.world.clock
        machine = rng.choice([*self.world.machines, *self._strangers])
        start = rng.uniform(0, self._calm)
        seconds = min(self._calm - start, rng.expovariate(10 / self._calm))
        faults: dict[str, object] = {
            "is_cut_off": True,
            "delay": rng.uniform(0, 10),
            "slowdown": rng.uniform(1, 100),
            "loss": rng.uniform(0, 0.8),
            "replay": 1.0,
            "engine_fails": True,
        }
        match fault := rng.choice([*faults, "machine", "owner", "owner-unsaved"]):
            case "machine":
                clock.after(start, machine.stop)
                clock.after(start + seconds, machine.start)
            case "owner":
                clock.after(start, partial(self._crash_owner, seconds))
            case "owner-unsaved":
                self._set_for(machine, "crash_owner", self._crash_once(seconds), start, seconds)
            case _:
                self._set_for(machine, fault, faults[fault], start, seconds)

    def _set_for(
        self, machine: VirtualMachine, name: str, value: object, start: float, seconds: float
    ) -> None:
        change = partial(setattr, machine.faults, name)
        self.world.clock.after(start, partial(change, value))
        self.world.clock.after(start + seconds, partial(change, getattr(Faults(), name)))

    def _crash_once(self, seconds: float) -> Callable[[], bool]:
        calls = itertools.count(-self._rng.randrange(8))
        return lambda: next(calls) == 0 and self._crash_owner(seconds)

    def _crash_owner(self, seconds: float) -> bool:
        owner = self.world.owner
        if owner.is_up:
            owner.crash()
            self.world.clock.after(seconds, owner.start)
        return True


def explore(plan: PoolPlan, seeds: Iterable[int]) -> Iterator[tuple[int, list[str]]]:
    """Each seed, with what went wrong under its schedule."""
    config = replace(plan.config, steps=min(plan.config.steps, _MAX_STEPS))
    plan = dataclasses.replace(plan, config=config)
    calm = config.steps * pace_of(plan, 0).seconds_per_step
    return ((seed, FaultSchedule(plan, seed, calm).run()) for seed in seeds)


def violations(world: PoolWorld, honest: Collection[str]) -> Iterator[str]:
    """The trainer's side is read from its database and its ledger, as they are left."""
    owner, oracle = world.owner, world.oracle
    owner.crash()
    owner.start()
    members, earned, in_ledger = owner.pipeline.pool.members, Counter[str](), Counter[str]()
    for (key, _, _), group in oracle.credited:
        earned[key] += group.token_count
    for entry in verify_chain(owner.run, owner.database.entries()):
        for event in entry.body.events:
            in_ledger[event.key] += event.credit
    yield from _wronged(world, honest)
    for key, member in members.items():
        credit = member.totals.credit
        if credit != in_ledger[key] or (
            "inference" in member.heartbeat.roles and credit != earned[key]
        ):
            yield f"wrong credit: {credit} in place of {earned[key]}; ledger: {in_ledger[key]}"
    times = Counter(place for place, _ in oracle.credited)
    if twice := [place for place, count in times.items() if count > 1]:
        yield f"credited twice: {len(twice)} slots, the first in step {twice[0][1]}"
    if lost := [p for p in oracle.taken_in - times.keys() - oracle.excused if p[0] in honest]:
        yield f"credit lost: {len(lost)} groups were taken in and never heard of again"
    trained = [cast(PlannedGroup, group) for batch in oracle.batches.values() for group in batch]
    if len({*map(id, trained)}) < len(trained) or any(group.flaw for group in trained):
        yield "bad batch: a group was trained on twice, or was forged"


def _wronged(world: PoolWorld, honest: Collection[str]) -> Iterator[str]:
    for key, member in world.owner.pipeline.pool.members.items():
        if key in honest and member.slashed:
            yield f"honest slash: {short(key)} for {member.slashed}"
        if key in honest and member.failures:
            yield f"honest key turned away: {short(key)}: {member.failures[0].failure}"


def _varied(plan: PoolPlan, rng: random.Random) -> PoolPlan:
    """With other rules, and a subnet so small that dead keys have to make room in it."""
    level, config = rng.choice((0, 1, 2, 2, 4)), plan.config
    training = replace(
        config.training,
        async_level=level,
        max_staleness=level + rng.choice((0, 2)),
        save_every=rng.choice((1, 3)),
    )
    pool = replace(config.pool, max_per_subnet=rng.choice((3, 64)))
    return dataclasses.replace(plan, config=replace(config, training=training, pool=pool))
