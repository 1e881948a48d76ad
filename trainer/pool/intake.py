"""Whether a submission is let in, on its way to `trainer.pool.triage`. No I/O.

Leased slots are taken in however far behind the validators are. It is the scheduler that holds
workers back, before they have done the work.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.pool import Receipt, Submission
from trainer.pool.batches import Batches
from trainer.pool.groups import GroupState, PendingSubmission
from trainer.pool.jobs import Jobs
from trainer.pool.leasing.leases import LeaseTable
from trainer.pool.membership.members import Pool
from trainer.pool.slots import Slots
from trainer.pool.steps import Steps
from trainer.pool.triage import Triage


class Intake:
    """Checks a submission's slots and policy, and marks those slots as filled."""

    def __init__(
        self,
        pool: Pool,
        slots: Slots,
        leases: LeaseTable,
        jobs: Jobs,
        triage: Triage,
        batches: Batches,
        steps: Steps,
    ) -> None:
        self._pool = pool
        self._slots = slots
        self._leases = leases
        self._jobs = jobs
        self._triage = triage
        self._batches = batches
        self._steps = steps

    def screen(self, submission: Signed[Submission]) -> Receipt | None:
        """The receipt of a submission that need not be read. Raises if it may not be made."""
        key, body = submission.signer, submission.body
        member = self._pool.in_good_standing(key)
        if receipt := member.receipts.get(submission.digest):
            return receipt
        if practice := self._pool.practising(key, "inference"):
            practice.check()
        if self._steps.ending is not None:
            return Receipt(submission.digest, body.step, "stale", "the run has ended")
        if body.first_slot < self._slots.filled(key, body.step):
            reason = f"slot {body.first_slot} of step {body.step + 1} is already filled"
            return Receipt(submission.digest, body.step, "duplicate", reason)
        if self._batches.is_stale(body.step):
            return self._stale(submission, "its policy is too far behind")
        if not self._batches.is_policy_for(body.step, body.manifest):
            return self._stale(submission, f"that is not the policy for step {body.step + 1} now")
        if not body.rewards or body.rewards not in (member.invite.rewards, member.earlier_graders):
            return self._stale(submission, "it was drawn with an earlier invite")
        self._slots.check(key, body.step, body.slots)
        return None

    def receive(
        self, submission: Signed[Submission], parquet: bytes, groups: list[Group]
    ) -> Receipt:
        if receipt := self.screen(submission):
            return receipt
        key, body = submission.signer, submission.body
        self._jobs.check_room(len(parquet))
        self._slots.fill(key, body.step, body.slots.stop)
        seconds = self._leases.arrived(
            key, body.step, len(groups), self._steps.opened_at(body.step)
        )
        member = self._pool.edit(key)
        member.submissions += 1
        member.furthest = max(member.furthest, (body.step, body.slots.stop))
        if body.rewards == member.invite.rewards:
            member.earlier_graders = None  # Or it would have two prompts to choose from.
        invite = replace(member.invite, rewards=body.rewards)
        pending = PendingSubmission(submission, invite, parquet, seconds, member.heartbeat.setup)
        pending.states = dict.fromkeys(body.slots, GroupState.RECEIVED)
        practice = self._pool.practising(key, "inference")
        pending.is_practice = bool(practice and practice.has_begun)
        self._triage.open(pending, groups)
        return member.receipts[submission.digest]

    def take_back(self, kept: Iterable[tuple[PendingSubmission, list[Group]]]) -> None:
        """After a restart: the submissions that the database kept, each with all its groups."""
        for submission, groups in kept:
            submission.may_train = self._batches.is_policy_for(submission.step, submission.manifest)
            unsettled = [group for group in groups if group.slot in submission.states]
            self._triage.take_back(submission, unsettled)

    def _stale(self, submission: Signed[Submission], reason: str) -> Receipt:
        """Any relay can send an old submission again, so only a new one goes on the record."""
        member, body = self._pool.edit(submission.signer), submission.body
        receipt = Receipt(submission.digest, body.step, "stale", reason)
        if (body.step, body.first_slot) >= member.furthest:
            member.furthest = (body.step, body.slots.stop)
            if not self._pool.practising(submission.signer, "inference"):
                member.count(rejected=body.groups)
            member.note(receipt)
        return receipt
