"""Where the run stands: which steps are open, what they wait for, and the next batch. No I/O."""

from collections import deque
from statistics import fmean

from node.proof.rollouts import Group
from node.protocol.peer import Role
from node.protocol.run import Opening, Policy
from trainer.config import PoolConfig
from trainer.pool.members import Pool
from trainer.rollouts.batches import AcceptedGroup, Batches
from trainer.rollouts.jobs import Jobs
from trainer.rollouts.review import Review
from trainer.rollouts.slots import Slots


class Steps:
    def __init__(
        self,
        rules: PoolConfig,
        groups_per_step: int,
        pool: Pool,
        slots: Slots,
        jobs: Jobs,
        review: Review,
        batches: Batches,
    ) -> None:
        #: Every published policy, by step.
        self.policies: dict[int, Policy] = {}
        #: Whether the learner is idle for want of the current step's batch.
        self.is_awaited = False
        #: Why the run has ended, once it has.
        self.ending: str | None = None
        #: A group from each of the last batches, the newest first.
        self.samples = deque[Group](maxlen=3)
        self._rules = rules
        self._groups_per_step = groups_per_step
        self._pool = pool
        self._slots = slots
        self._jobs = jobs
        self._review = review
        self._batches = batches
        self._backlog_limit = max(64, 20 * groups_per_step)
        self._last_seen: list[tuple[float, bool]] = []

    @property
    def current(self) -> int:
        """The step whose batch is taken next."""
        return self._batches.step

    @property
    def is_full(self) -> bool:
        return self._batches.is_full

    def policy_step(self, step: int) -> int:
        return self._batches.policy_for(step)

    def activity(self, is_paused: bool) -> str:
        if self.ending is not None or is_paused:
            return self.ending or f"paused before step {self.current}"
        if self.is_awaited:
            return f"step {self.current} {self._obstacle()}"
        return f"training step {self.current - 1}"

    def openings(self) -> tuple[Opening, ...]:
        """Open slots as needed, and list the steps that are short."""
        batches = self._batches
        if len(self._pool.members) < self._rules.start_with:
            return ()
        pending = [each.step for each in self._jobs for g in each.groups if batches.wants(g)]
        shortfall = batches.shortfall(max(self.policies), pending)
        shortfall = {step: n for step, n in shortfall.items() if not batches.has_run_dry(step)}
        # With the validators far behind, more slots would only make more groups go stale.
        if self._jobs.groups < self._backlog_limit:
            awaited = batches.step if self.is_awaited else None
            self._slots.open(shortfall, self._pool.workers(), batches.signal_share, awaited)
        return tuple(Opening(s, self._policy_for(s), self._slots.allowed[s]) for s in shortfall)

    @property
    def has_run_dry(self) -> bool:
        """Whether the current step has used up its groups without filling its batch."""
        step = self._batches.step
        waiting = any(pending.step <= step for pending in self._jobs)
        return self._batches.has_run_dry(step) and not self._batches.is_full and not waiting

    @property
    def recent_reward(self) -> float:
        """The mean over the groups that were accepted since the last batch."""
        return fmean([reward for reward, _ in self._batches.seen] or [0.0])

    def _obstacle(self) -> str:
        """What the current step's batch is waiting for."""
        if (missing := self._rules.start_with - len(self._pool.members)) > 0:
            return f"is waiting for {missing} more members, as pool.start_with asks"
        if waiting := self._jobs.groups:
            return f"is waiting for a certified validator to check {waiting} groups"
        if not (workers := len(self._pool.workers())):
            return "is waiting for an inference node to join"
        lacking = self._batches.shortfall(max(self.policies), ()).get(self._batches.step)
        if lacking is None:
            return "is waiting for its policy to be published"
        return f"is waiting for {lacking} more groups with signal from {workers} inference nodes"

    def take_batch(self) -> tuple[list[AcceptedGroup], dict[str, float]]:
        """The full batch, and figures on it and on all that was accepted since the last one."""
        step = self._batches.step
        batch = self._batches.take(self._pool.is_proven, self._rules.max_unproven_share)
        for old in [each for each in self._slots.allowed if self._batches.is_stale(each)]:
            self._slots.forget(old)
        for pending in self._jobs:
            if self._batches.is_stale(pending.step):
                self._jobs.remove(pending)
                self._review.drop(pending, "stale", "no validator reached it in time")
        # With nothing new, the last figures stand. The batch's own would leave out solved tasks.
        seen = self._last_seen = self._batches.seen or self._last_seen
        self._batches.seen = []
        self.samples.appendleft(batch[0].group)
        return batch, {
            "reward": fmean(reward for reward, _ in seen),
            "filtered": fmean(not signal for _, signal in seen),
            "staleness": fmean(step - self._batches.policy_for(each.step) for each in batch),
        }

    def filled_by(self, key: str) -> dict[int, int]:
        return self._slots.filled_by(key, range(self._batches.step - 32, self._batches.step + 32))

    def wanted(self) -> tuple[Role, ...]:
        """Uncertified validators are wanted while a batch's worth of groups is waiting for them."""
        waiting = sum(len(pending.groups) for pending in self._jobs if pending.for_uncertified)
        short = waiting > max(16, self._groups_per_step) and len(self._pool.workers()) > 2
        return ("validator",) if short else ("inference",)

    def close(self, ending: str) -> None:
        """The run is over, so what is still waiting will never be checked."""
        self.ending = ending
        for pending in self._jobs:
            self._jobs.remove(pending)
            self._review.drop(pending, "stale", "the run ended first")

    def _policy_for(self, step: int) -> Policy:
        return self.policies[self._batches.policy_for(step)]
