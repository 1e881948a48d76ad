"""Who checks which groups, and what follows from their findings. No I/O.

A group with signal goes to a certified validator, since it may be trained on. The others only earn
credit: those of a new key are all checked and those of a proven key by lot, by an uncertified
validator if one is idle. Its word stands only if it approves, shows its prefill, and escapes the
audit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from node.errors import Refused
from node.proof.audit import audit, check_witnesses
from node.proof.rollouts import Group
from node.protocol.pool import Finding, Outcome, Receipt
from node.protocol.run import Thresholds
from trainer.config import VerificationConfig
from trainer.pool.members import Member, Pool
from trainer.rollouts.batches import Batches
from trainer.rollouts.jobs import Jobs, PendingGroups, PendingSubmission, Report


@dataclass(frozen=True)
class Strike:
    """Groups that count against a member: enough to slash it, or marginal ones that may add up.

    `report` is the member's own, if it is struck as a validator. `is_first` says that its record
    was clean before, so that its earlier strikes no longer count.
    """

    member: Member
    submission: PendingSubmission
    report: Report | None
    slashes: bool = True
    is_first: bool = True


class Review:
    """`width` is the model's. `lot` draws a number from 0 to 1."""

    def __init__(
        self,
        rules: VerificationConfig,
        thresholds: Thresholds,
        width: int,
        pool: Pool,
        jobs: Jobs,
        batches: Batches,
        lot: Callable[[], float],
    ) -> None:
        self.thresholds = thresholds
        self._rules = rules
        self._width = width
        self._pool = pool
        self._jobs = jobs
        self._batches = batches
        self._lot = lot

    def open(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        author = self._pool.edit(submission.record.signer)
        rate = self._rules.spot_check_rate if self._pool.is_proven(author.invite.key) else 1.0
        queued = {anyone: PendingGroups(submission, [], anyone) for anyone in (False, True)}
        for group in groups:
            if self._batches.wants(group):
                queued[self._rules.train_on_volunteers].groups.append(group)
            elif self._batches.seems_dry(submission.record.body.step) or self._lot() < rate:
                queued[True].groups.append(group)
            else:
                self._accept(submission, group, validator="")
        for pending in queued.values():
            if pending.groups:
                self._jobs.add(pending)
        self._conclude(submission)

    def settle(self, pending: PendingGroups, report: Report) -> list[Strike]:
        if len(report.findings) != len(pending.groups):
            raise Refused("malformed", "a verdict needs one finding for each group")
        validator = self._pool.edit(report.verdict.signer)
        certified = validator.invite.certified
        if not certified and not self._stands(pending, report, validator):
            pending.holder, pending.report = None, report
            return []
        self._jobs.remove(pending)
        self._credit(validator, pending.groups)
        slashes = self._audit(pending, pending.report, report.findings) if pending.report else []
        author = self._pool.edit(pending.author)
        if certified and (reason := _weigh(author, report.findings, lambda f: f.is_marginal)):
            self.drop(pending, "fraud", reason)
            return [*slashes, self._slash(author, reason, pending.submission, None)]
        for group, finding in zip(pending.groups, report.findings, strict=True):
            if finding.judgement == "accepted":
                self._accept(pending.submission, group, validator.invite.key)
            else:
                author.count(rejected=1)
                pending.submission.doubt = str(finding)
        self._conclude(pending.submission)
        return slashes

    def drop(self, pending: PendingGroups, outcome: Outcome, reason: str) -> None:
        """Reject groups that are out of the queue. A receipt for fraud is never overwritten."""
        record, author = pending.submission.record, self._pool.edit(pending.author)
        author.count(rejected=len(pending.groups))
        known = author.receipts.get(record.digest)
        if not known or known.outcome != "fraud":
            author.note(Receipt(record.digest, pending.step, outcome, reason))

    def _stands(self, pending: PendingGroups, report: Report, uncertified: Member) -> bool:
        if not self._pool.is_proven(uncertified.invite.key) or self._lot() < self._rules.audit_rate:
            return False
        pairs = zip(pending.groups, report.findings, strict=True)
        shown = (check_witnesses(*pair, self._width, self.thresholds) for pair in pairs)
        return all(each.judgement == "accepted" for each in chain(report.findings, shown))

    def _audit(
        self, pending: PendingGroups, report: Report, certified: Sequence[Finding]
    ) -> list[Strike]:
        uncertified = self._pool.edit(report.verdict.signer)
        if uncertified.slashed:
            return []
        audited = []
        for group, claimed, found in zip(pending.groups, report.findings, certified, strict=True):
            result = audit(group, claimed, found, self._width, self.thresholds)
            if result.judgement != "accepted":
                uncertified.count(rejected=1)
                audited.append(result)
            elif claimed.judgement == found.judgement != "inconclusive":
                self._credit(uncertified, [group])
                audited.append(result)
        if reason := _weigh(uncertified, audited, lambda _: True):
            return [self._slash(uncertified, reason, pending.submission, report)]
        return []

    def _accept(self, submission: PendingSubmission, group: Group, validator: str) -> None:
        record = submission.record
        self._credit(self._pool.edit(record.signer), [group])
        self._batches.add(submission.invite, validator, record.body.step, group)

    def _credit(self, member: Member, groups: Sequence[Group]) -> None:
        member.count(accepted=len(groups), credit=sum(each.token_count for each in groups))

    def _conclude(self, submission: PendingSubmission) -> None:
        record = submission.record
        outcome: Outcome = "inconclusive" if submission.doubt else "accepted"
        if submission in self._jobs.submissions(record.signer):
            outcome = "pending"
        receipt = Receipt(record.digest, record.body.step, outcome, submission.doubt)
        self._pool.edit(record.signer).note(receipt)

    def _slash(
        self, member: Member, reason: str, submission: PendingSubmission, report: Report | None
    ) -> Strike:
        member.evidence = submission.record.digest
        self.ban(member.invite.key, reason)
        return Strike(member, submission, report)

    def ban(self, key: str, reason: str) -> None:
        self._pool.edit(key).slashed = reason
        self._pool.banned.append(key)
        self._batches.discard(key)
        self._jobs.release(key)
        for pending in self._jobs:
            if pending.author == key:
                self._jobs.remove(pending)
                self.drop(pending, "inconclusive", "its author was slashed")


def _weigh(
    member: Member, findings: Sequence[Finding], is_marginal: Callable[[Finding], bool]
) -> str | None:
    """Add certified findings to a member's record. Returns why to slash it, if there is cause."""
    for finding in findings:
        if finding.judgement == "fraud":
            return str(finding)
    for finding in findings:
        if finding.judgement == "accepted":
            member.trust.confirm()
        else:
            member.trust.doubt(is_marginal(finding))
        if member.trust.is_broken:
            return f"sequential: too many marginal groups, the last for {finding}"
    return None
