"""Builds the parts that a group passes through, from its slot to its batch."""

import random
from collections.abc import Callable, Collection

from node.protocol.envelope import Signed
from node.protocol.run import Run, recipe_of
from trainer.config import Config
from trainer.pool.batches import Batches
from trainer.pool.commands import Commands
from trainer.pool.curriculum import Curriculum
from trainer.pool.group_metrics import GroupMetrics
from trainer.pool.groups import Journal
from trainer.pool.intake import Intake
from trainer.pool.jobs import Jobs
from trainer.pool.leases import LeaseTable
from trainer.pool.members import Pool
from trainer.pool.review import Review
from trainer.pool.scheduler import LeaseScheduler
from trainer.pool.slots import Slots
from trainer.pool.speeds import Speeds
from trainer.pool.steps import Steps

_unpredictable = random.SystemRandom().random


class Pipeline:
    """For code that builds other parts. Those get the pieces that they use.

    `secret` is the owner's. `rng` draws the spot checks and audits, which nobody must foresee.
    `own` are the keys of the trainer's own workers.
    """

    def __init__(
        self,
        config: Config,
        run: Signed[Run],
        secret: bytes,
        certified: Collection[str],
        clock: Callable[[], float],
        rng: Callable[[], float] = _unpredictable,
        own: Collection[str] = (),
    ) -> None:
        recipe, rules, size = recipe_of(run), config.verification, config.training.groups_per_step
        longest, speeds = recipe.sampling.group_size * recipe.sampling.max_tokens, Speeds(clock)
        self.pool = pool = Pool(run, secret, certified, config.pool, clock, rules.proven_after, own)
        self.commands = Commands()
        self.slots = slots = Slots()
        self.journal = Journal()
        self.jobs = jobs = Jobs(pool, self.journal, recipe.model.parameters, clock)
        self.batches = batches = Batches(
            config.training, config.steps, self.journal, GroupMetrics(recipe.sampling)
        )
        self.curriculum = curriculum = Curriculum(run, config.training.no_signal_weight)
        self.review = review = Review(run, rules, pool, jobs, batches, speeds, curriculum, rng)
        self.steps = steps = Steps(
            config.pool, size, pool, self.commands, slots, jobs, review, batches, clock
        )
        leases = LeaseTable(slots, speeds, clock)
        self.scheduler = LeaseScheduler(
            size, longest, pool, slots, jobs, batches, steps, speeds, leases, clock
        )
        self.intake = Intake(pool, slots, leases, jobs, review, batches, steps)
