"""The way of a submission: from its arrival, through a verdict, into a batch. No I/O."""

from collections.abc import Callable, Collection, Sequence

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.pool import Finding, Outcome, Receipt, Submission
from node.protocol.run import Opening, Policy
from trainer.batches import Batches, Slots
from trainer.config import Config
from trainer.jobs import Jobs, Waiting
from trainer.pool import Member, Pool


class Intake:
    def __init__(
        self,
        config: Config,
        rewards: Collection[str],
        certified: Collection[str],
        clock: Callable[[], float],
    ) -> None:
        self.pool = Pool(rewards, certified, config.pool.invited, clock)
        self.jobs = Jobs(self.pool.is_alive, clock)
        self.batches = Batches(config.training, config.steps)
        self.slots = Slots()
        #: Every published policy, by step.
        self.policies: list[Policy] = []
        self._backlog_limit = max(64, 20 * config.training.groups_per_step)
        self._seen: list[tuple[float, bool]] = []

    def screen(self, submission: Signed[Submission]) -> Receipt | None:
        """The receipt of a submission that need not be read. Raises if it may not be made."""
        key, body = submission.signer, submission.body
        member = self.pool.in_good_standing(key)
        if receipt := member.receipts.get(submission.digest):
            return receipt
        if self.batches.is_stale(body.step):
            return self._reject(submission, "stale", "its policy is too far behind")
        if self.slots.is_duplicate(key, body.step, body.slots):
            reason = f"slot {body.first_slot} of step {body.step} is already filled"
            return Receipt(submission.digest, body.step, "duplicate", reason)
        self.slots.check(key, body.step, body.slots)
        if body.manifest != self._policy_for(body.step).manifest:
            raise Refused("wrong-policy", f"that is not the manifest for step {body.step}")
        return None

    def receive(
        self, submission: Signed[Submission], parquet: bytes, groups: list[Group]
    ) -> Receipt:
        if receipt := self.screen(submission):
            return receipt
        key, body = submission.signer, submission.body
        self.jobs.add(Waiting(submission, parquet, groups))
        self.slots.fill(key, body.step, body.slots)
        return self.pool.members[key].note(Receipt(submission.digest, body.step, "pending"))

    def settle(self, waiting: Waiting, findings: Sequence[Finding]) -> Member | None:
        """Act on a certified validator's findings. Returns the author if it was slashed."""
        submission, step = waiting.submission, waiting.submission.body.step
        member = self.pool.members[submission.signer]
        if len(findings) != len(waiting.groups):
            raise Refused("malformed", "a verdict needs one finding for each group")
        self.jobs.remove(waiting)
        for finding in findings:
            if finding.judgement == "fraud":
                self._reject(submission, "fraud", _reason(finding))
                self._slash(member, _reason(finding))
                return member
        for group, finding in zip(waiting.groups, findings, strict=True):
            if finding.judgement == "accepted":
                member.counts.update(accepted=1, credit=group.token_count)
                self.batches.add(submission.signer, step, group)
                self._seen.append((sum(group.rewards) / len(group.rewards), group.has_signal))
            else:
                member.counts.update(rejected=1)
        doubt = next((each for each in findings if each.judgement != "accepted"), None)
        outcome: Outcome = "inconclusive" if doubt else "accepted"
        member.note(Receipt(submission.digest, step, outcome, _reason(doubt) if doubt else ""))
        return None

    def openings(self, learner_idle: bool) -> tuple[Opening, ...]:
        """Open slots as needed, and list the steps that are short."""
        batches = self.batches
        pending = [w.submission.body.step for w in self.jobs for g in w.groups if g.has_signal]
        shortfall = batches.shortfall(len(self.policies) - 1, pending)
        shortfall = {step: n for step, n in shortfall.items() if not batches.has_run_dry(step)}
        # With the validators far behind, more slots would only make more groups go stale.
        if sum(len(waiting.groups) for waiting in self.jobs) < self._backlog_limit:
            awaited = batches.step if learner_idle else None
            self.slots.open(shortfall, self.pool.workers(), batches.signal_share, awaited)
        return tuple(Opening(s, self._policy_for(s), self.slots.allowed[s]) for s in shortfall)

    @property
    def has_run_dry(self) -> bool:
        """Whether the current step has used up its groups without filling its batch."""
        step = self.batches.step
        waiting = any(each.submission.body.step <= step for each in self.jobs)
        return self.batches.has_run_dry(step) and not self.batches.is_full and not waiting

    @property
    def recent_reward(self) -> float:
        """The mean over the groups that were accepted since the last batch."""
        return sum(reward for reward, _ in self._seen) / max(1, len(self._seen))

    def obstacle(self) -> str:
        """What the current step's batch is waiting for."""
        if waiting := sum(len(each.groups) for each in self.jobs):
            return f"is waiting for a certified validator to check {waiting} groups"
        if not (workers := len(self.pool.workers())):
            return "is waiting for an inference node to join"
        lacking = self.batches.shortfall(len(self.policies) - 1, ()).get(self.batches.step)
        if lacking is None:
            return "is waiting for its policy to be published"
        return f"is waiting for {lacking} more groups with signal from {workers} inference nodes"

    def take_batch(self) -> tuple[list[Group], dict[str, float]]:
        """The full batch, and figures on it and on all that was accepted since the last one."""
        step, batch = self.batches.step, self.batches.take()
        for ready in batch:
            self.pool.members[ready.key].counts.update(trained_on=1)
        for old in [each for each in self.slots.allowed if self.batches.is_stale(each)]:
            self.slots.forget(old)
        for waiting in self.jobs:
            if self.batches.is_stale(waiting.submission.body.step):
                self.jobs.remove(waiting)
                self._reject(waiting.submission, "stale", "no validator reached it in time")
        groups = [ready.group for ready in batch]
        seen = self._seen or [(sum(each.rewards) / len(each.rewards), True) for each in groups]
        self._seen = []
        lag = sum(step - self.batches.policy_for(ready.step) for ready in batch)
        return groups, {
            "reward": sum(reward for reward, _ in seen) / len(seen),
            "filtered": sum(not signal for _, signal in seen) / len(seen),
            "staleness": lag / len(batch),
        }

    def _policy_for(self, step: int) -> Policy:
        return self.policies[self.batches.policy_for(step)]

    def _slash(self, member: Member, reason: str) -> None:
        member.slashed = reason
        self.pool.banned.append(member.invite.key)
        self.batches.discard(member.invite.key)
        for waiting in self.jobs:
            if waiting.submission.signer == member.invite.key:
                self.jobs.remove(waiting)
                self._reject(waiting.submission, "inconclusive", "its author was slashed")

    def _reject(self, submission: Signed[Submission], outcome: Outcome, reason: str) -> Receipt:
        member = self.pool.members[submission.signer]
        member.counts.update(rejected=submission.body.groups)
        return member.note(Receipt(submission.digest, submission.body.step, outcome, reason))


def _reason(finding: Finding) -> str:
    return f"{finding.check}: {finding.detail}"[:300]
