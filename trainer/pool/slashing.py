"""When the findings of certified validators put a member out of the run. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.protocol.findings import Finding
from trainer.pool.batches import Batches
from trainer.pool.groups import PendingSubmission
from trainer.pool.jobs import Jobs, Report
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool
from trainer.pool.membership.trust import Trust
from trainer.pool.settlement import Settlement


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


class Slashing:
    """Keeps each member's record of trust, and takes a slashed member's work out of the run."""

    def __init__(self, pool: Pool, jobs: Jobs, batches: Batches, settlement: Settlement) -> None:
        self._pool = pool
        self._jobs = jobs
        self._batches = batches
        self._settlement = settlement

    def weigh(
        self,
        member: Member,
        findings: Sequence[Finding],
        marginal: Sequence[bool],
        submission: PendingSubmission,
        report: Report | None = None,
    ) -> list[Strike]:
        """Add certified findings to a member's record, and slash it if there is cause."""
        is_first = not member.trust.score
        if cause := _cause_to_slash(member.trust, findings, marginal):
            member.evidence = submission.record.digest
            member.evidence_policy = submission.manifest
            member.slashed_for = cause.check
            member.slashed_in_sequence = cause.judgement != "fraud"
            reason = str(cause)
            if member.slashed_in_sequence:
                reason = f"sequential: too many marginal groups, the last for {cause}"
            self.ban(member.invite.key, reason)
        if cause or (any(marginal) and member.trust.score):
            return [Strike(member, submission, report, slashes=bool(cause), is_first=is_first)]
        return []

    def ban(self, key: str, reason: str) -> None:
        self._pool.ban(key, reason)
        self._batches.discard(key)
        self._jobs.release(key)
        self._settlement.drop_queued(
            lambda pending: pending.author == key, "inconclusive", "its author was slashed"
        )


def _cause_to_slash(
    trust: Trust, findings: Sequence[Finding], marginal: Sequence[bool]
) -> Finding | None:
    """A finding of fraud, or else the marginal one with which the sequential test ends."""
    for finding in findings:
        if finding.judgement == "fraud":
            return finding
    for finding, is_marginal in zip(findings, marginal, strict=True):
        if finding.judgement == "accepted":
            trust.confirm()
        else:
            trust.doubt(is_marginal)
        if trust.is_broken:
            return finding
    return None
