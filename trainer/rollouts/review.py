"""Who checks which groups, and what follows from their findings. No I/O.

A group with signal goes to a certified validator, since it may be trained on. The others only earn
credit: those of a new key are all checked and those of a proven key by lot, by a volunteer if one
is idle. A volunteer's word stands only if it approves, shows its prefill, and escapes the audit.
"""

import random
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
from trainer.rollouts.jobs import Arrival, Case, Jobs, Report

_unpredictable = random.SystemRandom().random


@dataclass(frozen=True)
class Slash:
    """`report` is the member's own, if it was slashed as a validator."""

    member: Member
    arrival: Arrival
    report: Report | None


class Review:
    """`width` is the model's. The lots must be unpredictable, unless a test draws them."""

    def __init__(
        self,
        rules: VerificationConfig,
        thresholds: Thresholds,
        width: int,
        pool: Pool,
        jobs: Jobs,
        batches: Batches,
        lot: Callable[[], float] = _unpredictable,
    ) -> None:
        self.thresholds = thresholds
        self._rules = rules
        self._width = width
        self._pool = pool
        self._jobs = jobs
        self._batches = batches
        self._lot = lot

    def is_proven(self, member: Member) -> bool:
        return member.trust.passed >= self._rules.proven_after

    def open(self, arrival: Arrival, groups: Sequence[Group]) -> None:
        author = self._pool.edit(arrival.submission.signer)
        rate = self._rules.spot_check_rate if self.is_proven(author) else 1.0
        cases = {volunteers: Case(arrival, [], volunteers) for volunteers in (False, True)}
        for group in groups:
            if self._batches.wants(group):
                cases[self._rules.train_on_volunteers].groups.append(group)
            elif self._lot() < rate:
                cases[True].groups.append(group)
            else:
                self._accept(arrival, group, validator="")
        for case in cases.values():
            if case.groups:
                self._jobs.add(case)
        self._conclude(arrival)

    def settle(self, case: Case, report: Report) -> list[Slash]:
        if len(report.findings) != len(case.groups):
            raise Refused("malformed", "a verdict needs one finding for each group")
        validator = self._pool.edit(report.verdict.signer)
        certified = validator.invite.certified
        if not certified and not self._stands(case, report, validator):
            case.holder, case.report = None, report
            return []
        self._jobs.remove(case)
        self._credit(validator, case.groups)
        slashes = self._audit(case, case.report, report.findings) if case.report else []
        author = self._pool.edit(case.author)
        if certified and (reason := _weigh(author, report.findings, lambda f: f.is_marginal)):
            self.drop(case, "fraud", reason)
            return [*slashes, self._slash(author, reason, case.arrival, None)]
        for group, finding in zip(case.groups, report.findings, strict=True):
            if finding.judgement == "accepted":
                self._accept(case.arrival, group, validator.invite.key)
            else:
                author.count(rejected=1)
                case.arrival.doubt = str(finding)
        self._conclude(case.arrival)
        return slashes

    def drop(self, case: Case, outcome: Outcome, reason: str) -> None:
        """Reject a case that is out of the queue. A receipt for fraud is never overwritten."""
        submission, author = case.arrival.submission, self._pool.edit(case.author)
        author.count(rejected=len(case.groups))
        known = author.receipts.get(submission.digest)
        if not known or known.outcome != "fraud":
            author.note(Receipt(submission.digest, case.step, outcome, reason))

    def _stands(self, case: Case, report: Report, volunteer: Member) -> bool:
        if not self.is_proven(volunteer) or self._lot() < self._rules.audit_rate:
            return False
        pairs = zip(case.groups, report.findings, strict=True)
        shown = (check_witnesses(*pair, self._width, self.thresholds) for pair in pairs)
        return all(each.judgement == "accepted" for each in chain(report.findings, shown))

    def _audit(self, case: Case, report: Report, certified: Sequence[Finding]) -> list[Slash]:
        volunteer = self._pool.edit(report.verdict.signer)
        if volunteer.slashed:
            return []
        audited = []
        for group, claimed, found in zip(case.groups, report.findings, certified, strict=True):
            result = audit(group, claimed, found, self._width, self.thresholds)
            if result.judgement != "accepted":
                volunteer.count(rejected=1)
                audited.append(result)
            elif claimed.judgement == found.judgement != "inconclusive":
                self._credit(volunteer, [group])
                audited.append(result)
        if reason := _weigh(volunteer, audited, lambda _: True):
            return [self._slash(volunteer, reason, case.arrival, report)]
        return []

    def _accept(self, arrival: Arrival, group: Group, validator: str) -> None:
        submission = arrival.submission
        self._credit(self._pool.edit(submission.signer), [group])
        self._batches.add(arrival.invite, validator, submission.body.step, group)

    def _credit(self, member: Member, groups: Sequence[Group]) -> None:
        member.count(accepted=len(groups), credit=sum(each.token_count for each in groups))

    def _conclude(self, arrival: Arrival) -> None:
        submission = arrival.submission
        outcome: Outcome = "inconclusive" if arrival.doubt else "accepted"
        if arrival in self._jobs.arrivals(submission.signer):
            outcome = "pending"
        receipt = Receipt(submission.digest, submission.body.step, outcome, arrival.doubt)
        self._pool.edit(submission.signer).note(receipt)

    def _slash(self, member: Member, reason: str, arrival: Arrival, report: Report | None) -> Slash:
        member.evidence = arrival.submission.digest
        self.ban(member.invite.key, reason)
        return Slash(member, arrival, report)

    def ban(self, key: str, reason: str) -> None:
        self._pool.edit(key).slashed = reason
        self._pool.banned.append(key)
        self._batches.discard(key)
        self._jobs.release(key)
        for case in self._jobs:
            if case.author == key:
                self._jobs.remove(case)
                self.drop(case, "inconclusive", "its author was slashed")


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
