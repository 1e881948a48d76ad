"""Which groups are checked, and by which kind of validator. No I/O.

The groups of the owner and of certified keys are trusted, and go to none. Any other with signal
goes to a certified validator, since it may be trained on. The others only earn credit: those of a
new key are all checked and those of a proven key at random, by an uncertified validator if one is
idle. A key's practice goes to a certified validator too, and earns nothing.

Uncertified validators do not screen groups with signal: that would add a delay and save no prefill.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from node.proof.no_fault import check_of_failures
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.findings import Finding
from node.protocol.run import OWNER, Run, recipe_of
from node.protocol.tasks import Draw
from trainer.config import VerificationConfig
from trainer.pool.batches import AcceptedGroup, Batches
from trainer.pool.groups import Grading, GroupState, PendingSubmission
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.membership.members import Pool
from trainer.pool.settlement import Settlement


class Triage:
    """Sends each received group to the owner's grading, to a validator, or straight to its credit.

    `rng` draws the spot checks, as numbers from 0 to 1 that no worker may foresee.
    """

    def __init__(
        self,
        run: Signed[Run],
        rules: VerificationConfig,
        pool: Pool,
        jobs: Jobs,
        batches: Batches,
        settlement: Settlement,
        rng: Callable[[], float],
    ) -> None:
        self._run_id = run.digest
        self._recipe = recipe_of(run)
        self._rules = rules
        self._pool = pool
        self._jobs = jobs
        self._batches = batches
        self._settlement = settlement
        self._rng = rng
        #: Hears of each graded group before any check, which holds back those with signal.
        self.on_graded: Callable[[Group], None] = lambda _: None

    def open(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """Take in the groups of a new submission, and write its receipt."""
        sampling = self._recipe.sampling
        for group in groups:
            if group.failure:
                if sampling.max_turns:
                    self._batches.metrics.see_failure()
                finding = Finding("inconclusive", check_of_failures(sampling), group.failure)
                self._settlement.reject(submission, group, finding)
        whole = [group for group in groups if not group.failure]
        if self._recipe.is_graded_by_owner:
            self._await_grading(submission, whole)
        else:
            self._sort(submission, whole)
        self._settlement.write_receipt(submission)

    def take_back(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """Go on after a restart. The owner grades again, as its reward may have been edited."""
        if self._recipe.is_graded_by_owner:
            self._await_grading(submission, groups)
        else:
            self._queue(submission, self._without_accepted(submission, groups))

    def graded(self, pending: PendingGroups, gradings: Sequence[Grading]) -> None:
        """Go on with groups that the owner has graded, unless they were dropped meanwhile."""
        if pending not in self._jobs:
            return
        self._jobs.remove(pending)
        submission = pending.submission
        groups = []
        for group, grading in zip(pending.groups, gradings, strict=True):
            submission.gradings[group.slot] = grading
            groups.append(replace(group, rewards=grading.rewards))
        self._sort(submission, self._without_accepted(submission, groups))
        self._settlement.write_receipt(submission)

    def _await_grading(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        if groups:
            self._jobs.add(PendingGroups(submission, list(groups), OWNER), GroupState.UNGRADED)

    def _without_accepted(
        self, submission: PendingSubmission, groups: Sequence[Group]
    ) -> list[Group]:
        """Hand those that were accepted before a restart to the batches, and return the others."""
        unchecked = []
        for group in groups:
            if group.slot in submission.accepted_by:
                self._batches.take_back(AcceptedGroup(submission, group))
            else:
                unchecked.append(group)
        return unchecked

    def _sort(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """Queue the groups that are to be checked, and accept the others."""
        checks_all = (
            submission.is_practice
            or not self._pool.is_proven(submission.author)
            or self._batches.seems_without_signal(submission.step)
        )
        rate = 1.0 if checks_all else self._rules.spot_check_rate
        checked = []
        for group in groups:
            if group.rewards and not submission.is_practice:
                self.on_graded(group)
            if not group.is_trusted and (self._batches.wants(group) or self._rng() < rate):
                checked.append(group)
            else:
                self._settlement.accept(submission, group, validator=None)
        self._queue(submission, checked)

    def _queue(self, submission: PendingSubmission, groups: Sequence[Group]) -> None:
        """Groups are kept apart by their grader, which a validator may lack."""
        alike = defaultdict[tuple[str, GroupState], list[Group]](list)
        for group in groups:
            draw = Draw(self._run_id, submission.invite, submission.step, group.slot)
            source, _ = draw.task(self._recipe)
            is_for_anyone = self._may_go_to_uncertified(submission, group)
            state = GroupState.OFFERED if is_for_anyone else GroupState.QUEUED
            alike[source.reward, state].append(group)
        for (grader, state), together in alike.items():
            self._jobs.add(PendingGroups(submission, together, grader), state)

    def _may_go_to_uncertified(self, submission: PendingSubmission, group: Group) -> bool:
        if submission.is_practice:
            return False
        if self._batches.wants(group):
            return self._rules.train_on_volunteers
        # A lack of signal may end the run, and that takes a certified validator's word.
        return not self._batches.seems_without_signal(submission.step)
