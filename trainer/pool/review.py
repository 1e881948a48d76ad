"""Who checks which groups, and what follows from their findings. No I/O.

A group with signal goes to a certified validator, since it may be trained on. The others only earn
credit: those of a new key are all checked and those of a proven key by lot, by an uncertified
validator if one is idle. Its word stands only if it approves, shows its prefill, and escapes the
audit. A key's practice goes to a certified validator too, and earns nothing.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from node.errors import Refused
from node.proof.audit import (
    audit,
    audit_practice,
    check_witnesses,
    counts_against_validator,
    witnessed_tokens,
)
from node.proof.logprobs import TOKEN_SIZE
from node.proof.no_fault import check_of_failures, downgraded
from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES
from node.protocol.envelope import Signed
from node.protocol.findings import Check, Doubt, Finding
from node.protocol.pool import Job, Receipt, ReceiptOutcome, Verdict
from node.protocol.run import OWNER, Run, recipe_of
from node.protocol.tasks import Draw
from node.protocol.thresholds import Thresholds
from trainer.config import VerificationConfig
from trainer.pool.batches import AcceptedGroup, Batches
from trainer.pool.curriculum import Curriculum
from trainer.pool.groups import PendingSubmission
from trainer.pool.jobs import Jobs, PendingGroups, Report
from trainer.pool.member import Member
from trainer.pool.members import Pool
from trainer.pool.mismatches import Mismatches
from trainer.pool.practice import VALIDATORS_ROW, Practice
from trainer.pool.practices import Practices
from trainer.pool.speeds import Speeds
from trainer.pool.trust import Trust

log = logging.getLogger(__name__)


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
    """`rng` draws a number from 0 to 1."""

    def __init__(
        self,
        run: Signed[Run],
        rules: VerificationConfig,
        pool: Pool,
        jobs: Jobs,
        batches: Batches,
        speeds: Speeds,
        curriculum: Curriculum,
        rng: Callable[[], float],
    ) -> None:
        self._run_id, self._recipe = run.digest, recipe_of(run)
        thresholds = rules.thresholds or PROFILES[self._recipe.precision]
        self.practices = Practices(self._recipe, thresholds, pool)
        self._rules = rules
        self._width = self._recipe.model.width
        self._pool = pool
        self._jobs = jobs
        self._batches = batches
        self._speeds = speeds
        self._curriculum = curriculum
        self._rng = rng
        self._mismatches = Mismatches()
        self._told: dict[Check, tuple[int, int]] = {}

    @property
    def thresholds(self) -> Thresholds:
        return self.practices.thresholds

    @property
    def hides_rewards(self) -> bool:
        """The owner's are nobody else's business."""
        return self._recipe.is_graded_by_owner

    def open(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        for group in filter(lambda group: group.failure, groups):
            if self._recipe.sampling.max_turns:
                self._batches.metrics.see_failure()
            check = check_of_failures(self._recipe.sampling)
            self._reject(submission, Finding("inconclusive", check, group.failure))
        played = [group for group in groups if not group.failure]
        if self._recipe.is_graded_by_owner:
            self._await_grading(submission, played)
            self._conclude(submission)
        else:
            self._sort(submission, played)

    def take_back(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """After a restart. The owner grades again, as its reward may have been edited."""
        if self._recipe.is_graded_by_owner:
            self._await_grading(submission, groups)
        else:
            self._queue(submission, self._unchecked(submission, groups, dict(submission.kept)))

    def _await_grading(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        if groups:
            self._jobs.add(PendingGroups(submission, [*groups], OWNER, False, is_graded=False))

    def graded(self, pending: PendingGroups, groups: Sequence[Group]) -> None:
        """`groups` have the owner's rewards, or none where nothing got a score."""
        if pending in self._jobs:
            validators = dict(pending.submission.kept)
            self._jobs.remove(pending)
            self._sort(pending.submission, self._unchecked(pending.submission, groups, validators))

    def _unchecked(
        self, submission: PendingSubmission, groups: Sequence[Group], by: dict[int, str | None]
    ) -> list[Group]:
        """The others were accepted before a restart, and only wait for a batch."""
        for group in groups:
            validator = by[group.slot]
            if validator is not None:
                self._batches.take_back(AcceptedGroup(submission, validator, group))
        return [group for group in groups if by[group.slot] is None]

    def _sort(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """Queue the groups that are to be checked, and accept the others."""
        is_proven = self._pool.is_proven(submission.record.signer)
        rate = self._rules.spot_check_rate if is_proven else 1.0
        if submission.is_practice or self._batches.seems_without_signal(
            submission.record.body.step
        ):
            rate = 1.0
        checked = []
        for group in groups:
            if self._batches.wants(group) or self._rng() < rate:
                checked.append(group)
            else:
                self._accept(submission, group, validator=None)
        self._queue(submission, checked)
        self._conclude(submission)

    def _queue(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """Groups are kept apart by their grader, which a validator may lack."""
        step, queued = submission.record.body.step, dict[tuple[str, bool], list[Group]]()
        for group in groups:
            draw = Draw(self._run_id, submission.invite, step, group.slot)
            if submission.is_practice:
                for_uncertified = False
            elif self._batches.wants(group):
                for_uncertified = self._rules.train_on_volunteers
            else:
                for_uncertified = not self._batches.seems_without_signal(step)
            grader = draw.task(self._recipe.sources)[0].reward
            queued.setdefault((grader, for_uncertified), []).append(group)
        for (grader, for_uncertified), alike in queued.items():
            self._jobs.add(PendingGroups(submission, alike, grader, for_uncertified))

    def hear(
        self, handed_out: Sequence[PendingGroups], job: Signed[Job], verdict: Signed[Verdict]
    ) -> list[Strike]:
        """A certified validator's verdict counts even when late, unless another's came first."""
        validator, findings = self._pool.in_good_standing(verdict.signer), verdict.body.findings
        if [len(each) for each in findings] != [len(each.groups) for each in handed_out]:
            raise Refused("malformed", "a verdict needs one finding for each group")
        self._jobs.finish(verdict.signer)
        self._pool.edit(verdict.signer).verdicts += 1
        strikes, practice = [], self._pool.practising(verdict.signer, "validator")
        for pending, found in zip(handed_out, findings, strict=True):
            if pending in self._jobs and (
                validator.invite.certified or pending.holder == verdict.signer
            ):
                fair = tuple(downgraded(each, pending.grader) for each in found)
                strikes += self._settle(pending, Report(job, verdict, fair, practice))
        return strikes

    def _settle(self, pending: PendingGroups, report: Report) -> list[Strike]:
        validator, findings = self._pool.edit(report.verdict.signer), report.findings
        if failure := next((each for each in findings if each.is_validators_failure), None):
            if self._jobs.fail(pending, validator.invite.key):
                self._jobs.remove(pending)
                pending.submission.doubt = (
                    f"no validator could check it, through no fault of its own ({failure})"
                )
                self._conclude(pending.submission)
            return []
        certified = validator.invite.certified
        if not certified and not self._stands(pending, report, validator):
            pending.holder, pending.report = None, report
            return []
        self._jobs.remove(pending)
        self._credit(validator, pending.groups)
        strikes = (
            self._audit(pending, pending.report, findings, validator) if pending.report else []
        )
        author = self._pool.edit(pending.author)
        practice = self._pool.practice(pending.author, "inference", pending.submission.setup)
        if pending.submission.is_practice and practice and not practice.has_passed:
            self._practise(pending, findings, practice, validator)
            return strikes
        pending.submission.is_practice = False  # It has passed since it sent these.
        if certified:
            weighed = (
                self.practices.weighed(author, practice, finding, group.token_count, validator)
                for group, finding in zip(pending.groups, findings, strict=True)
            )
            findings = tuple(self._mismatches.weighed(author, pending.grader, f) for f in weighed)
            marginal = [each.is_marginal for each in findings]
            strikes += self._weigh(author, findings, marginal, pending.submission, None)
        if author.slashed:
            self.drop(pending, "fraud", author.slashed)
            return strikes
        for group, finding in zip(pending.groups, findings, strict=True):
            if finding.judgement == "accepted":
                if certified and len(finding.logprobs) == TOKEN_SIZE * group.token_count:
                    pending.submission.logprobs[group.slot] = finding.logprobs
                self._accept(pending.submission, group, validator)
            else:
                self._reject(pending.submission, finding)
        self._conclude(pending.submission)
        return strikes

    def _practise(
        self, pending: PendingGroups, findings: Sequence[Finding], practice: Practice, by: Member
    ) -> None:
        author, tokens = self._pool.edit(pending.author), [g.token_count for g in pending.groups]
        self.practices.judge(author, practice, [*zip(findings, tokens, strict=True)], by)
        if practice.has_passed:  # It has served as a probe too.
            self._batches.group_tokens = self._batches.group_tokens or fmean(tokens)
            for count in tokens:
                self._speeds.note(pending.author, count, pending.submission.seconds)
        self.drop(pending, "practice", "passed" if practice.has_passed else practice.failure)

    def _reject(self, submission: PendingSubmission, finding: Finding) -> None:
        """One group, for which nobody is slashed."""
        author = self._pool.edit(submission.record.signer)
        author.count(rejected=0 if submission.is_practice else 1)
        self._speeds.note(submission.record.signer, 0, submission.seconds)
        submission.doubt = str(finding)
        if finding.check.doubt is Doubt.USERS_CODE or finding.check in (
            Check.HISTORY,
            Check.ROUNDING,
        ):
            self._tell_owner(author, finding)

    def _tell_owner(self, author: Member, finding: Finding) -> None:
        """For each cause, of a step's first group and of every hundredth after it."""
        step, count = self._told.get(finding.check, (-1, 0))
        count = count + 1 if step == self._batches.step else 0
        self._told[finding.check] = (self._batches.step, count)
        if count % 100 == 0:
            log.warning("dropped a group of %s: %s", author.heartbeat.name, finding)

    def drop(self, pending: PendingGroups, outcome: ReceiptOutcome, reason: str) -> None:
        """Reject groups that are out of the queue. A receipt for fraud is never overwritten."""
        record, author = pending.submission.record, self._pool.edit(pending.author)
        is_blameless = pending.submission.is_practice or (outcome == "stale" and pending.failures)
        author.count(rejected=0 if is_blameless else len(pending.groups))
        known = author.receipts.get(record.digest)
        if not known or known.outcome != "fraud":
            author.note(Receipt(record.digest, pending.step, outcome, reason))

    def _stands(self, pending: PendingGroups, report: Report, uncertified: Member) -> bool:
        is_proven = self._pool.is_proven(uncertified.invite.key) and not report.practice
        if not is_proven or self._rng() < self._rules.audit_rate:
            return False
        pairs = zip(pending.groups, report.findings, strict=True)
        shown = (check_witnesses(*pair, self._width, self.thresholds) for pair in pairs)
        return all(each.judgement == "accepted" for each in chain(report.findings, shown))

    def _audit(
        self, pending: PendingGroups, report: Report, certified: Sequence[Finding], by: Member
    ) -> list[Strike]:
        uncertified = self._pool.edit(report.verdict.signer)
        if uncertified.slashed:
            return []
        audited, certified = [], [downgraded(each, pending.grader) for each in certified]
        triples = [*zip(pending.groups, report.findings, certified, strict=True)]
        rules = (self._width, self.thresholds)
        if report.practice and not report.practice.has_passed:
            shown = ((audit_practice(*each, *rules), witnessed_tokens(each[0])) for each in triples)
            measured = [(finding, tokens) for finding, tokens in shown if finding]
            self.practices.judge(uncertified, report.practice, measured, by, VALIDATORS_ROW)
            return []
        practice = self._pool.practice(report.verdict.signer, "validator")
        for group, claimed, found in triples:
            result = audit(group, claimed, found, *rules)
            if practice and result.statistics:
                result = self.practices.weighed(
                    uncertified, practice, result, witnessed_tokens(group), by
                )
            if result.judgement != "accepted":
                uncertified.count(rejected=1)
                audited.append(result)
            elif claimed.judgement == found.judgement != "inconclusive":
                self._credit(uncertified, [group])
                audited.append(result)
        marginal = list(map(counts_against_validator, audited))
        return self._weigh(uncertified, audited, marginal, pending.submission, report)

    def _accept(
        self, submission: PendingSubmission, group: Group, validator: Member | None
    ) -> None:
        author = submission.record.signer
        self._credit(self._pool.edit(author), [group])
        self._speeds.note(author, group.token_count, submission.seconds)
        if group.rewards:
            body = submission.record.body
            self._curriculum.see(
                submission.invite, body.step, group.slot, body.manifest, group.has_signal
            )
        accepted = AcceptedGroup(submission, validator.invite.key if validator else "", group)
        self._batches.add(accepted, is_confirmed=bool(validator and validator.invite.certified))

    def _credit(self, member: Member, groups: Sequence[Group]) -> None:
        member.count(accepted=len(groups), credit=sum(each.token_count for each in groups))

    def _conclude(self, submission: PendingSubmission) -> None:
        record = submission.record
        outcome: ReceiptOutcome = "inconclusive" if submission.doubt else "accepted"
        if submission.awaits_verdict:
            outcome = "pending"
        receipt = Receipt(record.digest, record.body.step, outcome, submission.doubt)
        self._pool.edit(record.signer).note(receipt)

    def _weigh(
        self,
        member: Member,
        findings: Sequence[Finding],
        marginal: Sequence[bool],
        submission: PendingSubmission,
        report: Report | None,
    ) -> list[Strike]:
        """Add certified findings to a member's record, and slash it if there is cause."""
        is_first = not member.trust.score
        reason = _cause_to_slash(member.trust, findings, marginal)
        if reason:
            member.evidence = submission.record.digest
            member.evidence_policy = submission.record.body.manifest
            self.ban(member.invite.key, reason)
        if reason or (any(marginal) and member.trust.score):
            return [Strike(member, submission, report, bool(reason), is_first)]
        return []

    def ban(self, key: str, reason: str) -> None:
        self._pool.ban(key, reason)
        self._batches.discard(key)
        self._jobs.release(key)
        for pending in self._jobs:
            if pending.author == key:
                self._jobs.remove(pending)
                self.drop(pending, "inconclusive", "its author was slashed")


def _cause_to_slash(
    trust: Trust, findings: Sequence[Finding], marginal: Sequence[bool]
) -> str | None:
    for finding in findings:
        if finding.judgement == "fraud":
            return str(finding)
    for finding, is_marginal in zip(findings, marginal, strict=True):
        if finding.judgement == "accepted":
            trust.confirm()
        else:
            trust.doubt(is_marginal)
        if trust.is_broken:
            return f"sequential: too many marginal groups, the last for {finding}"
    return None
