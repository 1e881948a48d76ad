"""What follows from a verdict, for the groups, their worker and the validator. No I/O."""

from collections.abc import Sequence

from node.errors import Refused
from node.proof.logprobs import TOKEN_SIZE
from node.proof.no_fault import downgraded
from node.protocol.envelope import Signed
from node.protocol.findings import Finding
from node.protocol.pool import Job, Verdict
from trainer.pool.audits import Audits
from trainer.pool.jobs import Jobs, PendingGroups, Report
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool
from trainer.pool.membership.practice import Practice
from trainer.pool.mismatches import Mismatches
from trainer.pool.practices import Practices
from trainer.pool.settlement import Settlement
from trainer.pool.slashing import Slashing, Strike


class Verdicts:
    """Takes each verdict to the part that it concerns: an audit, a practice, a slash or credit."""

    def __init__(
        self,
        pool: Pool,
        jobs: Jobs,
        practices: Practices,
        audits: Audits,
        slashing: Slashing,
        settlement: Settlement,
    ) -> None:
        self._pool = pool
        self._jobs = jobs
        self._practices = practices
        self._audits = audits
        self._slashing = slashing
        self._settlement = settlement
        self._mismatches = Mismatches()

    def hear(
        self, handed_out: Sequence[PendingGroups], job: Signed[Job], verdict: Signed[Verdict]
    ) -> list[Strike]:
        """Act on a verdict. A certified one counts even when late, unless another's came first."""
        key, findings = verdict.signer, verdict.body.findings
        self._pool.in_good_standing(key)
        if [len(each) for each in findings] != [len(each.groups) for each in handed_out]:
            raise Refused("malformed", "a verdict needs one finding for each group")
        self._jobs.finish(key)
        validator = self._pool.edit(key)
        validator.verdicts += 1
        practice = self._pool.practising(key, "validator")
        strikes = []
        for pending, found in zip(handed_out, findings, strict=True):
            if pending in self._jobs and (validator.invite.certified or pending.holder == key):
                fair = tuple(downgraded(each, pending.grader) for each in found)
                strikes += self._act_on(pending, Report(job, verdict, fair, practice), validator)
        return strikes

    def _act_on(self, pending: PendingGroups, report: Report, validator: Member) -> list[Strike]:
        if failure := next((each for each in report.findings if each.is_validators_failure), None):
            if self._jobs.fail(pending, validator.invite.key):
                self._settlement.give_up(pending, failure)
            return []
        if not validator.invite.certified and not self._audits.stands(pending, report):
            self._jobs.queue_for_audit(pending, report)
            return []
        self._jobs.remove(pending)
        validator.credit(pending.groups)
        strikes = []
        if pending.report:
            strikes = self._audits.judge(pending, pending.report, report.findings, validator)
        return strikes + self._judge_author(pending, report.findings, validator)

    def _judge_author(
        self, pending: PendingGroups, findings: Sequence[Finding], validator: Member
    ) -> list[Strike]:
        submission = pending.submission
        author = self._pool.edit(submission.author)
        practice = self._pool.practice(submission.author, "inference", submission.setup)
        if submission.is_practice and practice and not practice.has_passed:
            self._judge_practice(pending, findings, practice, validator)
            return []
        submission.is_practice = False  # It has passed since it sent these.
        strikes = []
        if validator.invite.certified:
            findings = self._in_light_of_history(pending, findings, practice, validator)
            marginal = [each.is_marginal for each in findings]
            strikes = self._slashing.weigh(author, findings, marginal, submission)
        if author.slashed:
            self._settlement.drop(pending, "fraud", author.slashed)
        else:
            self._settle(pending, findings, validator)
        return strikes

    def _in_light_of_history(
        self,
        pending: PendingGroups,
        findings: Sequence[Finding],
        practice: Practice | None,
        by: Member,
    ) -> list[Finding]:
        """The findings as they count, given how the author's device and environment have done."""
        author = self._pool.members[pending.author]
        weighed = []
        for group, finding in zip(pending.groups, findings, strict=True):
            finding = self._practices.weighed(author, practice, finding, group.token_count, by)
            weighed.append(self._mismatches.weighed(author, pending.grader, finding))
        return weighed

    def _settle(
        self, pending: PendingGroups, findings: Sequence[Finding], validator: Member
    ) -> None:
        submission = pending.submission
        for group, finding in zip(pending.groups, findings, strict=True):
            if finding.judgement != "accepted":
                self._settlement.reject(submission, group, finding)
                continue
            has_logprobs = len(finding.logprobs) == TOKEN_SIZE * group.token_count
            if validator.invite.certified and has_logprobs:
                submission.logprobs[group.slot] = finding.logprobs
            self._settlement.accept(submission, group, validator)
        self._settlement.write_receipt(submission)

    def _judge_practice(
        self, pending: PendingGroups, findings: Sequence[Finding], practice: Practice, by: Member
    ) -> None:
        tokens = [group.token_count for group in pending.groups]
        found = list(zip(findings, tokens, strict=True))
        self._practices.judge(self._pool.members[pending.author], practice, found, by)
        if practice.has_passed:
            self._settlement.count_as_probe(pending.submission, pending.groups)
        reason = "passed" if practice.has_passed else practice.failure
        self._settlement.drop(pending, "practice", reason)
