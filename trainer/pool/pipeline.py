"""Builds the parts that a group passes through, from its lease to its batch."""

import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES
from node.protocol.envelope import Signed
from node.protocol.run import Policy, Run, recipe_of
from trainer.config import Config
from trainer.pool.audits import Audits
from trainer.pool.batches import Batches
from trainer.pool.curriculum import Curriculum
from trainer.pool.gradients.friends import Friends
from trainer.pool.gradients.jobs import GradientJobs
from trainer.pool.groups import GroupStates, PendingSubmission
from trainer.pool.intake import Intake
from trainer.pool.jobs import Jobs
from trainer.pool.leasing.leases import LeaseTable
from trainer.pool.leasing.scheduler import LeaseScheduler
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.pool.practices import Practices
from trainer.pool.settlement import Settlement
from trainer.pool.slashing import Slashing
from trainer.pool.slots import Slots
from trainer.pool.speeds import Speeds
from trainer.pool.steps import Steps
from trainer.pool.triage import Triage
from trainer.pool.verdicts import Verdicts

_unpredictable = random.SystemRandom().random


@dataclass(frozen=True)
class DurableState:
    """The three tables that must outlive the trainer. Each remembers what is yet to be written."""

    pool: Pool
    slots: Slots
    groups: GroupStates

    @property
    def is_edited(self) -> bool:
        return bool(self.pool.edited or self.slots.edited or self.groups.edited)

    def mark_written(self) -> None:
        self.pool.edited.clear()
        self.slots.edited.clear()
        self.groups.edited.clear()


class Pipeline:
    """The pool's parts, each built from those above it. Only code that builds other parts has it.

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
        recipe = recipe_of(run)
        rules = config.verification
        speeds = Speeds(clock)
        states = GroupStates()

        self.rules = config.training
        self.pool = Pool(run, secret, certified, config.pool, clock, rules.proven_after, own)
        self.commands = Commands()
        self.slots = Slots()
        self.durable = DurableState(self.pool, self.slots, states)
        self.jobs = Jobs(self.pool, states, recipe.model.parameters, clock)
        self.batches = Batches(config.training, config.steps, states, recipe.sampling)
        self.curriculum = Curriculum(run, config.training.no_signal_weight)
        thresholds = rules.thresholds or PROFILES[recipe.precision]
        self.practices = Practices(recipe, thresholds, self.pool)

        settlement = Settlement(self.pool, states, self.jobs, self.batches, speeds, self.curriculum)
        self.slashing = Slashing(self.pool, self.jobs, self.batches, settlement)
        self.audits = Audits(
            rules.audit_rate, recipe.model.width, self.pool, self.practices, self.slashing, rng
        )
        self.verdicts = Verdicts(
            self.pool, self.jobs, self.practices, self.audits, self.slashing, settlement
        )
        self.triage = Triage(run, rules, self.pool, self.jobs, self.batches, settlement, rng)

        self.steps = Steps(
            config.pool,
            self.pool,
            self.commands,
            self.slots,
            self.jobs,
            settlement,
            self.batches,
            clock,
        )
        friends = Friends(self.pool, recipe.precision, rng)
        self.gradients = GradientJobs(self.pool, friends, lambda: self.steps.policies, clock)
        leases = LeaseTable(self.slots, speeds, clock)
        longest_group = recipe.sampling.group_size * recipe.sampling.max_tokens
        self.scheduler = LeaseScheduler(
            longest_group, self.pool, self.jobs, self.batches, self.steps, speeds, leases, clock
        )
        self.intake = Intake(
            self.pool, self.slots, leases, self.jobs, self.triage, self.batches, self.steps
        )

    def resume(
        self,
        policies: Iterable[Policy],
        first_step: int,
        waiting: Iterable[tuple[PendingSubmission, list[Group]]],
    ) -> None:
        """Go on from the newest of these policies, once the members and slots have been restored.

        Nothing is known of the slots before `first_step`.
        """
        self.batches.resume(policies, first_step)
        self.practices.reconsider()
        self.intake.take_back(waiting)
