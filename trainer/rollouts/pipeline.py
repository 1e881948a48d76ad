"""Builds the parts that a group passes through, from its slot to its batch."""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

from node.proof.thresholds import PROFILES
from node.protocol.envelope import Signed
from node.protocol.run import Run, recipe_of
from trainer.config import Config
from trainer.pool.members import Pool
from trainer.rollouts.batches import Batches
from trainer.rollouts.intake import Intake
from trainer.rollouts.jobs import Jobs
from trainer.rollouts.review import Review
from trainer.rollouts.slots import Slots
from trainer.rollouts.steps import Steps

_unpredictable = random.SystemRandom().random


@dataclass(frozen=True)
class Pipeline:
    """For code that builds other parts. Those get the pieces that they use."""

    pool: Pool
    slots: Slots
    jobs: Jobs
    review: Review
    batches: Batches
    steps: Steps
    intake: Intake


def build_pipeline(
    config: Config,
    run: Signed[Run],
    certified: Collection[str],
    clock: Callable[[], float],
    first_step: int = 0,
    lot: Callable[[], float] = _unpredictable,
) -> Pipeline:
    """`lot` draws the spot checks and audits. Members must not be able to predict it."""
    rules, recipe = config.verification, recipe_of(run)
    pool = Pool(run.body, certified, config.pool, clock, rules.proven_after)
    slots, jobs = Slots(), Jobs(pool, clock)
    batches = Batches(config.training, config.steps, first_step)
    thresholds = rules.thresholds or PROFILES[recipe.precision]
    review = Review(rules, thresholds, recipe.model.width, pool, jobs, batches, lot)
    parts = (pool, slots, jobs, review, batches)
    steps = Steps(config.pool, config.training.groups_per_step, *parts)
    return Pipeline(*parts, steps, Intake(*parts, steps))
