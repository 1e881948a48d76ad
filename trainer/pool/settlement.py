"""What a member gets for each group: credit or a rejection, and a receipt that says why. No I/O."""

import logging
from collections.abc import Callable, Sequence

from node.proof.rollouts import Group
from node.protocol.findings import Check, Doubt, Finding
from node.protocol.pool import Receipt, ReceiptOutcome
from trainer.pool.batches import AcceptedGroup, Batches
from trainer.pool.curriculum import Curriculum
from trainer.pool.groups import GroupState, GroupStates, PendingSubmission
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool
from trainer.pool.speeds import Speeds

# For each cause, the owner's log tells of a step's first dropped group and of every such one.
_TOLD_EVERY = 100

log = logging.getLogger(__name__)


class Settlement:
    """Ends the wait of groups. It is the only part that accepts or drops one."""

    def __init__(
        self,
        pool: Pool,
        states: GroupStates,
        jobs: Jobs,
        batches: Batches,
        speeds: Speeds,
        curriculum: Curriculum,
    ) -> None:
        self._pool = pool
        self._states = states
        self._jobs = jobs
        self._batches = batches
        self._speeds = speeds
        self._curriculum = curriculum
        # For each cause: the step in which it last dropped a group, and how many before that one.
        self._told: dict[Check, tuple[int, int]] = {}

    def accept(self, submission: PendingSubmission, group: Group, validator: Member | None) -> None:
        """Credit a group's worker, and offer the group to the batches."""
        submission.accepted_by[group.slot] = validator.invite.key if validator else ""
        self._states.move(submission, [group], GroupState.ACCEPTED)
        self._pool.edit(submission.author).credit([group])
        self._speeds.note(submission.author, group.token_count, submission.seconds)
        if group.rewards:
            self._curriculum.see(submission, group)
        is_confirmed = group.is_trusted or (validator is not None and validator.invite.certified)
        self._batches.add(AcceptedGroup(submission, group), is_confirmed)

    def reject(self, submission: PendingSubmission, group: Group, finding: Finding) -> None:
        """Drop one group for a finding that slashes nobody."""
        self._states.move(submission, [group], GroupState.DROPPED)
        author = self._pool.edit(submission.author)
        author.count(rejected=0 if submission.is_practice else 1)
        self._speeds.note(submission.author, 0, submission.seconds)
        submission.doubt = str(finding)
        submission.doubted_check = finding.check
        if finding.check.doubt in (Doubt.USERS_CODE, Doubt.DEVICE):
            self._tell_owner(author, finding)

    def give_up(self, pending: PendingGroups, failure: Finding) -> None:
        """Drop groups on which every validator has failed. Their worker is not to blame."""
        self._jobs.remove(pending)
        submission = pending.submission
        self._states.move(submission, pending.groups, GroupState.DROPPED)
        submission.doubt = f"no validator could check it, through no fault of its own ({failure})"
        submission.doubted_check = Check.NONE
        self.write_receipt(submission)

    def drop(self, pending: PendingGroups, outcome: ReceiptOutcome, reason: str) -> None:
        """Drop groups that have left the queue. A receipt for fraud is never overwritten."""
        submission = pending.submission
        self._states.move(submission, pending.groups, GroupState.DROPPED)
        author = self._pool.edit(submission.author)
        is_blameless = submission.is_practice or (outcome == "stale" and pending.failures)
        author.count(rejected=0 if is_blameless else len(pending.groups))
        known = author.receipts.get(submission.record.digest)
        if not known or known.outcome != "fraud":
            author.note(Receipt(submission.record.digest, submission.step, outcome, reason))

    def drop_queued(
        self, which: Callable[[PendingGroups], bool], outcome: ReceiptOutcome, reason: str
    ) -> None:
        """Take these groups out of the queue, and drop them."""
        for pending in self._jobs:
            if which(pending):
                self._jobs.remove(pending)
                self.drop(pending, outcome, reason)

    def count_as_probe(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """Learn a worker's speed from the practice that it has just passed."""
        tokens = [group.token_count for group in groups]
        if not self._batches.group_tokens:
            self._batches.group_tokens = sum(tokens) / len(tokens)
        for count in tokens:
            self._speeds.note(submission.author, count, submission.seconds)

    def write_receipt(self, submission: PendingSubmission) -> None:
        outcome: ReceiptOutcome = "accepted"
        if submission.awaits_verdict:
            outcome = "pending"
        elif submission.doubt:
            outcome = "inconclusive"
        receipt = Receipt(
            submission=submission.record.digest,
            step=submission.step,
            outcome=outcome,
            reason=submission.doubt,
            check=submission.doubted_check,
        )
        self._pool.edit(submission.author).note(receipt)

    def _tell_owner(self, author: Member, finding: Finding) -> None:
        step, count = self._told.get(finding.check, (-1, 0))
        count = count + 1 if step == self._batches.step else 0
        self._told[finding.check] = (self._batches.step, count)
        if count % _TOLD_EVERY == 0:
            log.warning("dropped a group of %s: %s", author.heartbeat.name, finding)
