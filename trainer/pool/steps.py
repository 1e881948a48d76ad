"""Where the run stands: which steps are open, what they wait for, and the next batch. No I/O."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from statistics import fmean, median

from node.bounded import keep_newest
from node.protocol.peer import Role
from node.protocol.run import OpenStep, Policy
from node.wording import counted
from trainer.config import PoolConfig
from trainer.pool.batches import AcceptedGroup, Batches
from trainer.pool.groups import GroupState
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.pool.settlement import Settlement
from trainer.pool.slots import Slots

# More than the oldest policy that a group may be of, with the steps that are open beside it.
_REMEMBERED_STEPS = 32


class Obstacle(Enum):
    MEMBERS = auto()
    PRACTICES = auto()
    POLICY = auto()
    GROUPS = auto()
    REWARDS = auto()
    VERDICTS = auto()


class Steps:
    """The run's steps, as the training loop, the head and the scheduler see them."""

    def __init__(
        self,
        rules: PoolConfig,
        pool: Pool,
        commands: Commands,
        slots: Slots,
        jobs: Jobs,
        settlement: Settlement,
        batches: Batches,
        clock: Callable[[], float],
    ) -> None:
        #: Whether the learner is idle for want of the current step's batch.
        self.is_awaited = False
        #: Why the run has ended, once it has.
        self.ending: str | None = None
        self._rules = rules
        self._pool = pool
        self._commands = commands
        self._slots = slots
        self._jobs = jobs
        self._settlement = settlement
        self._batches = batches
        self._clock = clock
        # When the run began, and then when each of the last batches was taken.
        self._taken_at = deque([clock()], maxlen=4)
        self._published_at: dict[int, float] = {}

    @property
    def current(self) -> int:
        """The step whose batch is taken next."""
        return self._batches.step

    @property
    def is_full(self) -> bool:
        return self._batches.is_full

    def policy_step(self, step: int) -> int:
        return self._batches.policy_for(step)

    @property
    def policies(self) -> Mapping[int, Policy]:
        return self._batches.policies

    def publish(self, policy: Policy) -> None:
        self._batches.policies[policy.step] = policy
        self._published_at[policy.step] = self._clock()
        for table in (self._batches.policies, self._published_at):
            keep_newest(table, _REMEMBERED_STEPS)

    def opened_at(self, step: int) -> float:
        return self._published_at.get(self.policy_step(step), self._taken_at[0])

    @property
    def pace(self) -> float:
        """The seconds that a step has taken lately, or that this one has if that is more."""
        steps = [later - earlier for earlier, later in itertools.pairwise(self._taken_at)]
        return max(median(steps or [0.0]), self._clock() - self._taken_at[-1])

    def seconds_until(self, step: int) -> float:
        """How long it should be until the learner wants this step's batch."""
        pace = self.pace
        left = 0.0 if self.is_awaited else self._taken_at[-1] + pace - self._clock()
        return left + (step - self.current) * pace

    def pending(self, expected: Iterable[PendingGroups]) -> dict[int, float]:
        """By the step that they were made for, the groups for a batch that await their verdict."""
        counts = defaultdict[int, float](float)
        for pending in expected:
            counts[pending.step] += self._batches.wanted_of(pending)
        return counts

    def shortfall(
        self,
        pending: Mapping[int, float] | None = None,
        coming: Mapping[int, Mapping[int, float]] | None = None,
    ) -> dict[int, float]:
        """The groups that each step lacks, if it is open to workers. See `Batches.shortfall`."""
        if self.ending is not None or self._commands.is_paused or self.missing_members > 0:
            return {}
        if pending is None:
            pending = self.pending(self._jobs.expected())
        at_once = defaultdict[int, float](float, pending)
        coming = coming or {}
        for made_for, count in coming.get(self.current, {}).items():
            at_once[made_for] += count
        lacking = self._batches.shortfall({**coming, self.current: at_once})
        return {step: n for step, n in lacking.items() if not self._batches.has_no_signal(step)}

    def open_steps(self) -> tuple[OpenStep, ...]:
        """For the head: the steps that are short."""
        return tuple(map(self.open_step, self.shortfall()))

    def open_step(self, step: int) -> OpenStep:
        return OpenStep(step, self.policies[self.policy_step(step)])

    @property
    def activity(self) -> str:
        if self.ending is not None or self._commands.is_paused:
            return self.ending or f"paused before step {self.current + 1}"
        if self.is_awaited:
            return f"step {self.current + 1} is waiting for {self._obstacle_in_words()}"
        return f"training step {self.current}"

    @property
    def obstacle(self) -> Obstacle:
        """What the current step's batch is waiting for."""
        if self.missing_members > 0:
            return Obstacle.MEMBERS
        if self.awaited_practices:
            return Obstacle.PRACTICES
        if self.current not in self._batches.open_steps:
            return Obstacle.POLICY
        if self.current in self.shortfall():
            return Obstacle.GROUPS
        return Obstacle.REWARDS if any(self._jobs.ungraded()) else Obstacle.VERDICTS

    def _obstacle_in_words(self) -> str:
        match self.obstacle:
            case Obstacle.MEMBERS:
                return f"{counted(self.missing_members, 'more member')}, as pool.start_with asks"
            case Obstacle.PRACTICES:
                members = counted(self.awaited_practices, "more member")
                return f"{members} to end practice, as pool.start_with asks"
            case Obstacle.POLICY:
                return "its policy to be published"
            case Obstacle.REWARDS:
                ungraded = sum(len(each.groups) for each in self._jobs.ungraded())
                return f"the owner's rewards on {counted(ungraded, 'group')}"
            case Obstacle.VERDICTS:
                return f"a certified validator to check {counted(self._jobs.groups, 'group')}"
        if workers := len(self._pool.workers()):
            groups = counted(max(1, self.shortfall()[self.current]), "more group")
            return f"{groups} with signal from {counted(workers, 'worker')}"
        return "a worker"

    @property
    def missing_members(self) -> int:
        if not self._rules.start_with:
            return 0
        return self._rules.start_with - sum(m.has_been_ready for m in self._pool.members.values())

    @property
    def awaited_practices(self) -> int:
        """How many more workers must pass or fail theirs before the first step's work is shared."""
        if self.current or not self._rules.start_with:
            return 0
        practices = (self._pool.practising(key, "inference") for key in self._pool.workers())
        under_way = sum(1 for practice in practices if practice and not practice.failure)
        return max(0, self.missing_members + under_way)

    @property
    def has_no_signal(self) -> bool:
        """Whether the current step has used up its groups without filling its batch."""
        step = self._batches.step
        if not self._batches.has_no_signal(step) or self._batches.is_full:
            return False
        return not any(pending.step <= step for pending in self._jobs.expected())

    @property
    def recent_reward(self) -> float:
        """The mean over the groups that were accepted since the last batch."""
        return self._batches.metrics.reward

    def take_batch(self) -> tuple[list[AcceptedGroup], dict[str, float]]:
        """The full batch, and metrics on it and on all that was accepted since the last one."""
        step = self._batches.step
        batch = self._batches.take(self._pool.is_proven, self._rules.max_unproven_share)
        self._taken_at.append(self._clock())
        self._slots.forget(self._batches.is_stale)
        self._settlement.drop_queued(
            lambda each: self._batches.is_stale(each.step),
            "stale",
            "no validator reached it in time",
        )
        metrics = self._batches.take_metrics(batch)
        metrics["staleness"] = fmean(step - self._batches.policy_for(each.step) for each in batch)
        if speed := self._jobs.speed:
            metrics["tokens_per_second/validation"] = speed
        return batch, metrics

    def filled_by(self, key: str) -> dict[int, int]:
        return self._slots.filled_by(
            key, range(self.current - _REMEMBERED_STEPS, self.current + _REMEMBERED_STEPS)
        )

    def wanted(self) -> tuple[Role, ...]:
        """Uncertified validators are wanted while a batch's worth of groups is waiting for them."""
        waiting = sum(len(each.groups) for each in self._jobs if each.state is GroupState.OFFERED)
        short = waiting > max(16, self._batches.size) and len(self._pool.workers()) > 2
        return ("validator",) if short else ("inference",)

    def close(self, ending: str) -> None:
        """The run is over, so what is still waiting will never be checked."""
        self.ending = ending
        self._settlement.drop_queued(lambda _: True, "stale", "the run ended first")
