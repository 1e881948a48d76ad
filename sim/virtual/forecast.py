"""What a plan comes to: the pace of its steps, and which part holds it back."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TypeVar

from msgspec.structs import replace

from node.errors import UserError
from sim.virtual.spec import Machines, PoolPlan
from sim.virtual.world import World, simulate

M = TypeVar("M", bound=Machines)
# With no faults, heartbeats need only keep the members alive. They are most of what is simulated.
_BEAT_SECONDS = 40.0
# A plan that would take longer than these is given up on, so that the command always ends.
_MAX_HEARTBEATS = 10_000_000
# A part holds the run back if twice as much of it would shorten a step by this share.
_WORTH_ADDING = 0.05
# Each other plan that is tried runs for only so many steps or groups, whichever takes longer.
_VARIANT_STEPS = 12
_VARIANT_GROUPS = 3000


@dataclass(frozen=True)
class StepTimes:
    """How long the steps after the first took. `wasted` is a share of the whole run's tokens."""

    step_seconds: tuple[float, ...]
    learner_busy: float
    wasted: float

    @property
    def seconds_per_step(self) -> float:
        return fmean(self.step_seconds)


def pace_of(plan: PoolPlan, seed: int) -> StepTimes:
    return simulate(_measure(plan, seed))


async def _measure(plan: PoolPlan, seed: int) -> StepTimes:
    world = World(plan, seed, _BEAT_SECONDS)
    world.start()
    longest = _MAX_HEARTBEATS * _BEAT_SECONDS / len(world.machines)
    ending = await world.until_ended(longest)
    if ending is None:
        raise UserError(
            f"only {len(world.oracle.batches)} steps end in {longest / 86400:.1f} days, "
            "which is as far as it simulates"
        )
    if ending.failure:
        raise UserError("the run would stop for lack of signal; raise training.max_filtered_groups")
    spans = [world.oracle.spans[step] for step in range(plan.config.steps)]
    seconds = tuple(later[1] - earlier[1] for earlier, later in itertools.pairwise(spans))
    busy = sum(ended - began for began, ended in spans[1:])
    return StepTimes(seconds, busy / sum(seconds), world.oracle.wasted)


def gains(plan: PoolPlan, seed: int, pace: StepTimes) -> dict[str, float]:
    """For each part that may be worth it, the share by which twice as much shortens a step."""
    enough = max(_VARIANT_STEPS, _VARIANT_GROUPS // plan.config.training.groups_per_step)
    steps = min(plan.config.steps, enough)
    plan = dataclasses.replace(plan, config=replace(plan.config, steps=steps))
    variants = _doubled(plan)
    # Nothing else could gain more than the learner's idle time, unless it shares its work.
    if pace.learner_busy > 1 - _WORTH_ADDING and not plan.friends:
        variants = {"learner": variants["learner"]}
    elif not plan.workers:  # Nothing is checked.
        del variants["validators"]
    now = fmean(pace.step_seconds[: steps - 1])
    return {part: 1 - pace_of(each, seed).seconds_per_step / now for part, each in variants.items()}


def bottleneck(gained: Mapping[str, float]) -> str:
    """The part of which more would help most."""
    return max(gained, key=gained.__getitem__)


def _doubled(plan: PoolPlan) -> dict[str, PoolPlan]:
    def more(machines: tuple[M, ...]) -> tuple[M, ...]:
        return tuple(replace(each, count=2 * each.count) for each in machines)

    def quicker(machines: tuple[M, ...]) -> tuple[M, ...]:
        return tuple(
            replace(
                each,
                megabits_up=2 * each.megabits_up,
                megabits_down=2 * each.megabits_down,
                load_seconds=each.load_seconds / 2,
            )
            for each in machines
        )

    owner, change = plan.owner, partial(dataclasses.replace, plan)
    sender = replace(
        owner,
        megabits=2 * owner.megabits,
        megabits_down=2 * owner.megabits_down,
        publish_seconds=owner.publish_seconds / 2,
    )
    checks = owner.checks_per_second
    return {
        "workers": change(workers=more(plan.workers), friends=more(plan.friends)),
        "validators": change(
            validators=more(plan.validators),
            owner=replace(owner, checks_per_second=checks and 2 * checks),
        ),
        "broadcast": change(
            owner=sender,
            workers=quicker(plan.workers),
            validators=quicker(plan.validators),
            friends=quicker(plan.friends),
        ),
        "learner": change(owner=replace(owner, tokens_per_second=2 * owner.tokens_per_second)),
    }
