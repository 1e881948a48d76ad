"""Seeded schedules of faults.

A schedule adds dishonest and useless keys and relays to a plan, and brings crashes, delays and
partitions on everyone for a time. After that, the run must end by itself, and what `invariants.py`
asks must hold.
"""

import asyncio
import dataclasses
import itertools
import logging
import math
import random
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from node.protocol.findings import Check, Finding
from sim.virtual.forecast import pace_of
from sim.virtual.invariants import violations, wronged
from sim.virtual.machines import Behaviour, MachineSpec, VirtualMachine
from sim.virtual.spec import PoolPlan, Validators
from sim.virtual.world import World, simulate

_FRAUD = Finding("fraud", Check.SAMPLING)
_MARGINAL = Finding("inconclusive", Check.TOPLOC)
_UNDERSTATED = Finding("inconclusive", Check.REWARD)
_SUBNET = "203.0.113.0/24"
_MAX_STEPS = 12
# A run has hung if, once the faults are over, it takes this many times as long as one with none.
_PATIENCE = 10

log = logging.getLogger(__name__)


class FaultSchedule:
    """One run of a plan under random faults, which all fall within its first `calm` seconds.

    That is how long the run takes with none.
    """

    def __init__(self, plan: PoolPlan, seed: int, calm: float) -> None:
        self._rng = random.Random(seed)
        self._calm = calm
        self._world = World(_varied(plan, self._rng), seed)
        self._after = asyncio.get_running_loop().call_later
        self._honest = {machine.key for machine in self._world.machines}

    async def run(self) -> list[str]:
        """What went wrong."""
        world, rng = self._world, self._rng
        if rng.random() < 0.3:
            for machine in world.machines:
                if machine.role == "validator":
                    machine.graders = ("math",)
        relays = rng.choice((0, 0, 1, 3))
        world.relays = {world.new_key().public: rng.random() < 0.5 for _ in range(relays)}
        if world.plan.friends and rng.random() < 0.5:
            self._add_broken_friend()
        world.start()
        self._add_strangers()
        for _ in range(rng.randint(1, 12)):
            self._add_fault()
        ending = await world.until_ended((1 + _PATIENCE) * self._calm)
        if ending is None or ending.failure:
            return [f"hang: {world.trainer.pipeline.steps.activity}", *wronged(world, self._honest)]
        return list(violations(world, self._honest))

    def _add_broken_friend(self) -> None:
        world, rng = self._world, self._rng
        error = rng.choice((-1.0, 0.0, 2.0, 1e6, math.nan, math.inf))
        spec = MachineSpec(world.new_key(), "friend", rng.choice(world.plan.friends), error=error)
        world.home.certified.append(spec.key.public)
        world.machines.append(VirtualMachine(spec, world))

    def _add_strangers(self) -> None:
        world, rng, calm = self._world, self._rng, self._calm
        plan = world.plan
        like_owners = plan.owner.as_friend
        worker = rng.choice(plan.workers or plan.friends or (like_owners,))
        validator = rng.choice(plan.validators or (Validators(like_owners.checks_per_second),))
        kinds: list[tuple[Behaviour, Finding | None]] = [
            ("worker", None),
            ("worker", None),
            ("validator", None),
            ("worker", rng.choice((_FRAUD, _MARGINAL, _UNDERSTATED))),
            ("validator", rng.choice((_FRAUD, Finding("accepted")))),
            ("hoarder", None),
        ]
        kinds += [("silent", None) for _ in range(8)]
        for behaviour, flaw in rng.sample(kinds, rng.randint(0, len(kinds))):
            rates = validator if behaviour == "validator" else worker
            machine = VirtualMachine(
                MachineSpec(world.new_key(), behaviour, rates, flaw, _SUBNET), world
            )
            machine.graders = rng.choice((("math",), ("math", "code")))
            world.machines.append(machine)
            if flaw is None:
                self._honest.add(machine.key)
            self._after(rng.uniform(0, calm / 2), machine.start)
            if rng.random() < 0.3:
                self._after(rng.uniform(calm / 2, calm), machine.stop)

    def _add_fault(self) -> None:
        rng = self._rng
        machine = rng.choice(self._world.machines)
        start = rng.uniform(0, self._calm)
        seconds = min(self._calm - start, rng.expovariate(10 / self._calm))
        # Each is a part of the machine, one of its fields, and that field's value in the fault.
        settings: list[tuple[object, str, object]] = [
            (machine.line, "is_cut_off", True),
            (machine.line, "delay", rng.uniform(0, 10)),
            (machine.line, "loss", rng.uniform(0, 0.8)),
            (machine.line, "replay", 1.0),
            (machine.device, "slowdown", rng.uniform(1, 100)),
            (machine.device, "is_failing", True),
        ]
        match rng.choice([*settings, "machine", "trainer", "trainer-unsaved"]):
            case "machine":
                self._after(start, machine.stop)
                self._after(start + seconds, machine.start)
            case "trainer":
                self._after(start, self._kill_trainer, seconds)
            case "trainer-unsaved":
                self._after(start, self._kill_before_saving, rng.randrange(8), seconds)
            case (part, str(name), value):
                self._after(start, setattr, part, name, value)
                self._after(start + seconds, setattr, part, name, getattr(part, name))

    def _kill_before_saving(self, saves_left: int, seconds: float) -> None:
        """Kill the trainer when it has handled an RPC and has yet to write down what that did."""
        saves = itertools.count()

        def before_saving() -> None:
            if next(saves) == saves_left:
                self._kill_trainer(seconds)

        self._world.before_saving = before_saving

    def _kill_trainer(self, seconds: float) -> None:
        if self._world.trainer.is_up:
            self._world.kill_trainer()
            self._after(seconds, self._world.start_trainer)


def explore(plan: PoolPlan, seeds: Iterable[int]) -> Iterator[tuple[int, list[str]]]:
    """Each seed, with what went wrong under its schedule."""
    config = replace(plan.config, steps=min(plan.config.steps, _MAX_STEPS))
    plan = dataclasses.replace(plan, config=config)
    calm = config.steps * pace_of(plan, 0).seconds_per_step
    return ((seed, _try(plan, seed, calm)) for seed in seeds)


def _try(plan: PoolPlan, seed: int, calm: float) -> list[str]:
    async def run() -> list[str]:
        return await FaultSchedule(plan, seed, calm).run()

    try:
        return simulate(run())
    except Exception as error:  # A bug is what is looked for, and its seed must not be lost.
        log.exception("a part has raised under the schedule of seed %d", seed)
        return [f"crash: {error!r}"]


def _varied(plan: PoolPlan, rng: random.Random) -> PoolPlan:
    """The plan with other rules, and a subnet so small that dead keys have to make room in it."""
    config = plan.config
    level = rng.choice((0, 1, 2, 2, 4))
    training = replace(
        config.training,
        async_level=level,
        max_staleness=level + rng.choice((0, 2)),
        save_every=rng.choice((1, 3)),
    )
    if plan.friends and training.groups_per_step % 2 == 0:
        training = replace(training, optimizer_steps=rng.choice((1, 2)))
    pool = replace(config.pool, max_per_subnet=rng.choice((3, 64)))
    return dataclasses.replace(plan, config=replace(config, training=training, pool=pool))
