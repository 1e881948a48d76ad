"""The way of a submission: from its arrival, through `trainer.rollouts.review`, into a batch. No I/O."""

from collections.abc import Callable, Collection
from statistics import fmean

from node.errors import Refused
from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES
from node.protocol.envelope import Signed
from node.protocol.peer import Role
from node.protocol.pool import Receipt, Submission
from node.protocol.run import Opening, Policy, Recipe
from trainer.config import Config
from trainer.pool.members import Pool
from trainer.rollouts.batches import Batches, Ready, Slots
from trainer.rollouts.jobs import Arrival, Jobs
from trainer.rollouts.review import Review

# Submissions of one key that may await a verdict. A cheat gets no further before it is caught.
_PENDING_IF_NEW, _PENDING_IF_PROVEN = 2, 4


class Intake:
    def __init__(
        self,
        config: Config,
        recipe: Recipe,
        certified: Collection[str],
        clock: Callable[[], float],
        first_step: int = 0,
    ) -> None:
        rewards = list(dict.fromkeys(source.reward for source in recipe.sources))
        self.pool = Pool(rewards, certified, config.pool, clock)
        self.jobs = Jobs(self.pool, clock)
        self.batches = Batches(config.training, config.steps, first_step)
        self.slots = Slots()
        rules = config.verification
        thresholds = rules.thresholds or PROFILES[recipe.precision]
        parts = (self.pool, self.jobs, self.batches)
        self.review = Review(rules, thresholds, recipe.model.width, *parts)
        #: Every published policy, by step.
        self.policies: dict[int, Policy] = {}
        self._backlog_limit = max(64, 20 * config.training.groups_per_step)
        self.is_closed = False
        self._groups_per_step = config.training.groups_per_step
        self._quorum = config.pool.start_with
        self._last_seen: list[tuple[float, bool]] = []

    def has_room_for(self, key: str) -> bool:
        proven = self._is_proven(key)
        return len(self.jobs.arrivals(key)) < (_PENDING_IF_PROVEN if proven else _PENDING_IF_NEW)

    def screen(self, submission: Signed[Submission]) -> Receipt | None:
        """The receipt of a submission that need not be read. Raises if it may not be made."""
        key, body = submission.signer, submission.body
        member = self.pool.in_good_standing(key)
        if receipt := member.receipts.get(submission.digest):
            return receipt
        if self.is_closed:
            return Receipt(submission.digest, body.step, "stale", "the run has ended")
        if self.batches.is_stale(body.step):
            return self._stale(submission, "its policy is too far behind")
        if self.slots.is_duplicate(key, body.step, body.slots):
            reason = f"slot {body.first_slot} of step {body.step} is already filled"
            return Receipt(submission.digest, body.step, "duplicate", reason)
        policy = self.policies.get(self.batches.policy_for(body.step))
        if policy is None or body.manifest != policy.manifest:
            return self._stale(submission, f"that is not the policy for step {body.step} now")
        if body.rewards != member.invite.rewards:
            return self._stale(submission, "it was drawn with an earlier invite")
        self.slots.check(key, body.step, body.slots)
        return None

    def receive(
        self, submission: Signed[Submission], parquet: bytes, groups: list[Group]
    ) -> Receipt:
        if receipt := self.screen(submission):
            return receipt
        key, body = submission.signer, submission.body
        if not self.has_room_for(key):
            raise Refused("busy", "this key's earlier submissions still await a verdict")
        self.jobs.check_room(len(parquet))
        self.slots.fill(key, body.step, body.slots)
        self.pool.edit(key).submissions += 1
        self.review.open(Arrival(submission, self.pool.members[key].invite, parquet), groups)
        return self.pool.members[key].receipts[submission.digest]

    def openings(self, learner_idle: bool) -> tuple[Opening, ...]:
        """Open slots as needed, and list the steps that are short."""
        batches = self.batches
        if len(self.pool.members) < self._quorum:
            return ()
        pending = [case.step for case in self.jobs for g in case.groups if batches.wants(g)]
        shortfall = batches.shortfall(max(self.policies), pending)
        shortfall = {step: n for step, n in shortfall.items() if not batches.has_run_dry(step)}
        # With the validators far behind, more slots would only make more groups go stale.
        if self.jobs.groups < self._backlog_limit:
            awaited = batches.step if learner_idle else None
            self.slots.open(shortfall, self.pool.workers(), batches.signal_share, awaited)
        return tuple(Opening(s, self._policy_for(s), self.slots.allowed[s]) for s in shortfall)

    @property
    def has_run_dry(self) -> bool:
        """Whether the current step has used up its groups without filling its batch."""
        step = self.batches.step
        waiting = any(case.step <= step for case in self.jobs)
        return self.batches.has_run_dry(step) and not self.batches.is_full and not waiting

    @property
    def recent_reward(self) -> float:
        """The mean over the groups that were accepted since the last batch."""
        return fmean([reward for reward, _ in self.batches.seen] or [0.0])

    def obstacle(self) -> str:
        """What the current step's batch is waiting for."""
        if (missing := self._quorum - len(self.pool.members)) > 0:
            return f"is waiting for {missing} more members, as pool.start_with asks"
        if waiting := self.jobs.groups:
            return f"is waiting for a certified validator to check {waiting} groups"
        if not (workers := len(self.pool.workers())):
            return "is waiting for an inference node to join"
        lacking = self.batches.shortfall(max(self.policies), ()).get(self.batches.step)
        if lacking is None:
            return "is waiting for its policy to be published"
        return f"is waiting for {lacking} more groups with signal from {workers} inference nodes"

    def take_batch(self) -> tuple[list[Ready], dict[str, float]]:
        """The full batch, and figures on it and on all that was accepted since the last one."""
        step = self.batches.step
        batch = self.batches.take(self._is_proven, self.pool.rules.max_unproven_share)
        for old in [each for each in self.slots.allowed if self.batches.is_stale(each)]:
            self.slots.forget(old)
        for case in self.jobs:
            if self.batches.is_stale(case.step):
                self.jobs.remove(case)
                self.review.drop(case, "stale", "no validator reached it in time")
        # With nothing new, the last figures stand. The batch's own would leave out solved tasks.
        seen = self._last_seen = self.batches.seen or self._last_seen
        self.batches.seen = []
        return batch, {
            "reward": fmean(reward for reward, _ in seen),
            "filtered": fmean(not signal for _, signal in seen),
            "staleness": fmean(step - self.batches.policy_for(ready.step) for ready in batch),
        }

    def filled_by(self, key: str) -> dict[int, int]:
        return self.slots.filled_by(key, range(self.batches.step - 32, self.batches.step + 32))

    def wanted(self) -> tuple[Role, ...]:
        """Volunteer validators are wanted while a batch's worth of groups is waiting for them."""
        waiting = sum(len(case.groups) for case in self.jobs if case.for_volunteers)
        short = waiting > max(16, self._groups_per_step) and len(self.pool.workers()) > 2
        return ("validator",) if short else ("inference",)

    def close(self) -> None:
        """The run is over, so what is still waiting will never be checked."""
        self.is_closed = True
        for case in self.jobs:
            self.jobs.remove(case)
            self.review.drop(case, "stale", "the run ended first")

    def _is_proven(self, key: str) -> bool:
        return self.review.is_proven(self.pool.members[key])

    def _stale(self, submission: Signed[Submission], reason: str) -> Receipt:
        member = self.pool.edit(submission.signer)
        member.count(rejected=submission.body.groups)
        return member.note(Receipt(submission.digest, submission.body.step, "stale", reason))

    def _policy_for(self, step: int) -> Policy:
        return self.policies[self.batches.policy_for(step)]
