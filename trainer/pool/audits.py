"""How far an uncertified validator is believed. No I/O.

Its word stands only if it approves, shows its prefill, and escapes a random audit. Otherwise a
certified validator checks the same groups, and the first one is judged by what that finds.
"""

from collections.abc import Callable, Sequence

from node.proof.audit import (
    audit,
    audit_practice,
    check_witnesses,
    counts_against_validator,
    witnessed_tokens,
)
from node.protocol.findings import Finding
from trainer.pool.jobs import PendingGroups, Report
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool
from trainer.pool.membership.practice import VALIDATORS_ROW, Practice
from trainer.pool.practices import Practices
from trainer.pool.slashing import Slashing, Strike


class Audits:
    """Decides which reports of uncertified validators are checked again, and judges those.

    `rate` is the share of sound reports that are, by the draws of `rng`. `width` is the model's.
    """

    def __init__(
        self,
        rate: float,
        width: int,
        pool: Pool,
        practices: Practices,
        slashing: Slashing,
        rng: Callable[[], float],
    ) -> None:
        self._rate = rate
        self._width = width
        self._pool = pool
        self._practices = practices
        self._slashing = slashing
        self._rng = rng

    def stands(self, pending: PendingGroups, report: Report) -> bool:
        """Whether an uncertified validator's report is taken with no second check."""
        is_proven = self._pool.is_proven(report.verdict.signer) and not report.practice
        if not is_proven or self._rng() < self._rate:
            return False
        if any(finding.judgement != "accepted" for finding in report.findings):
            return False
        thresholds = self._practices.thresholds
        return all(
            check_witnesses(group, finding, self._width, thresholds).judgement == "accepted"
            for group, finding in zip(pending.groups, report.findings, strict=True)
        )

    def judge(
        self, pending: PendingGroups, report: Report, found: Sequence[Finding], by: Member
    ) -> list[Strike]:
        """Hold a report against what the certified validator `by` has `found` in the groups."""
        audited = self._pool.edit(report.verdict.signer)
        if audited.slashed:
            return []
        if report.practice and not report.practice.has_passed:
            self._judge_practice(pending, report, report.practice, found, by)
            return []
        practice = self._pool.practice(report.verdict.signer, "validator")
        results = []
        for group, claimed, certified in zip(pending.groups, report.findings, found, strict=True):
            result = audit(group, claimed, certified, self._width, self._practices.thresholds)
            if practice and result.statistics:
                tokens = witnessed_tokens(group)
                result = self._practices.weighed(audited, practice, result, tokens, by)
            if result.judgement != "accepted":
                audited.count(rejected=1)
                results.append(result)
            elif claimed.judgement == certified.judgement != "inconclusive":
                audited.credit([group])
                results.append(result)
        marginal = [counts_against_validator(result) for result in results]
        return self._slashing.weigh(audited, results, marginal, pending.submission, report)

    def _judge_practice(
        self,
        pending: PendingGroups,
        report: Report,
        practice: Practice,
        found: Sequence[Finding],
        by: Member,
    ) -> None:
        thresholds = self._practices.thresholds
        measured = []
        for group, claimed, certified in zip(pending.groups, report.findings, found, strict=True):
            if shown := audit_practice(group, claimed, certified, self._width, thresholds):
                measured.append((shown, witnessed_tokens(group)))
        audited = self._pool.members[report.verdict.signer]
        self._practices.judge(audited, practice, measured, by, VALIDATORS_ROW)
