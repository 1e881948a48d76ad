"""Whether a submission is let in, on its way to `trainer.rollouts.review`. No I/O."""

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.pool import Receipt, Submission
from trainer.pool.members import Pool
from trainer.rollouts.batches import Batches
from trainer.rollouts.jobs import Jobs, PendingSubmission
from trainer.rollouts.review import Review
from trainer.rollouts.slots import Slots
from trainer.rollouts.steps import Steps

# Submissions of one key that may await a verdict. A cheat gets no further before it is caught.
_PENDING_IF_NEW, _PENDING_IF_PROVEN = 2, 4


class Intake:
    def __init__(
        self, pool: Pool, slots: Slots, jobs: Jobs, review: Review, batches: Batches, steps: Steps
    ) -> None:
        self._pool = pool
        self._slots = slots
        self._jobs = jobs
        self._review = review
        self._batches = batches
        self._steps = steps

    def has_room_for(self, key: str) -> bool:
        proven = self._pool.is_proven(key)
        return len(self._jobs.submissions(key)) < (
            _PENDING_IF_PROVEN if proven else _PENDING_IF_NEW
        )

    def screen(self, submission: Signed[Submission]) -> Receipt | None:
        """The receipt of a submission that need not be read. Raises if it may not be made."""
        key, body = submission.signer, submission.body
        member = self._pool.in_good_standing(key)
        if receipt := member.receipts.get(submission.digest):
            return receipt
        if self._steps.ending is not None:
            return Receipt(submission.digest, body.step, "stale", "the run has ended")
        if self._batches.is_stale(body.step):
            return self._stale(submission, "its policy is too far behind")
        if self._slots.is_duplicate(key, body.step, body.slots):
            reason = f"slot {body.first_slot} of step {body.step} is already filled"
            return Receipt(submission.digest, body.step, "duplicate", reason)
        policy = self._steps.policies.get(self._batches.policy_for(body.step))
        if policy is None or body.manifest != policy.manifest:
            return self._stale(submission, f"that is not the policy for step {body.step} now")
        if body.rewards != member.invite.rewards:
            return self._stale(submission, "it was drawn with an earlier invite")
        self._slots.check(key, body.step, body.slots)
        return None

    def receive(
        self, submission: Signed[Submission], parquet: bytes, groups: list[Group]
    ) -> Receipt:
        if receipt := self.screen(submission):
            return receipt
        key, body = submission.signer, submission.body
        if not self.has_room_for(key):
            raise Refused("busy", "this key's earlier submissions still await a verdict")
        self._jobs.check_room(len(parquet))
        self._slots.fill(key, body.step, body.slots)
        self._pool.edit(key).submissions += 1
        self._review.open(
            PendingSubmission(submission, self._pool.members[key].invite, parquet), groups
        )
        return self._pool.members[key].receipts[submission.digest]

    def _stale(self, submission: Signed[Submission], reason: str) -> Receipt:
        member = self._pool.edit(submission.signer)
        member.count(rejected=submission.body.groups)
        return member.note(Receipt(submission.digest, submission.body.step, "stale", reason))
