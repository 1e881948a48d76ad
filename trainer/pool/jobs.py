"""Groups that await a verdict, and which validator has which. No I/O."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.fields import GiB
from node.protocol.findings import Finding
from node.protocol.pool import MAX_FILES_SIZE, MAX_JOB_GROUPS, MAX_JOB_SUBMISSIONS, Job, Verdict
from trainer.pool.groups import GroupState, GroupStates, PendingSubmission
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool
from trainer.pool.membership.practice import Practice
from trainer.pool.requests import Requests
from trainer.pool.speeds import Speeds

_MAX_WAITING_SIZE = 1 * GiB
# A job is about this long for its validator, so that none holds work that another could start.
_JOB_SECONDS = 60.0
# Any machine that is worth waiting for does better than these, over a job: its line, in bytes a
# second, the loading of a policy, in parameters a second, and its prefill, in tokens a second.
_SLOWEST_LINE = 100e3
_SLOWEST_LOAD = 50e6
_SLOWEST_PREFILL = 200
_LEAST_SECONDS = 5.0
# An uncertified validator gets no job while this many of its verdicts await confirmation.
_MAX_UNCONFIRMED = 2
# A worker checks nothing while another would check all that waits this many times sooner.
_QUICKER = 4.0
# A validator is not given groups again on which its machine has failed this often.
_MAX_FAILURES = 3


@dataclass(frozen=True)
class Report:
    """A validator's findings on some pending groups, and the records that bind it to them.

    `practice` is the validator's, if it had not passed when the verdict came.
    """

    job: Signed[Job]
    verdict: Signed[Verdict]
    findings: tuple[Finding, ...]
    practice: Practice | None = None


@dataclass(eq=False)
class PendingGroups:
    """Those groups of a submission that go the same way, and so are in the same state."""

    submission: PendingSubmission
    groups: list[Group]
    grader: str
    #: While they are `CHECKING`: the validator that has them, and when another may.
    holder: str | None = None
    deadline: float = math.inf
    #: What an uncertified validator found, for a certified one to audit.
    report: Report | None = None
    #: By validator, how often its machine has failed on these groups.
    failures: Counter[str] = field(default_factory=Counter)

    @property
    def state(self) -> GroupState:
        return self.submission.states[self.groups[0].slot]

    @cached_property
    def author(self) -> str:
        return self.submission.author

    @cached_property
    def step(self) -> int:
        return self.submission.step

    @property
    def manifest(self) -> str:
        return self.submission.manifest

    @cached_property
    def tokens(self) -> int:
        return sum(len(g.prompt) + g.token_count + g.observed_count for g in self.groups)

    @cached_property
    def with_signal(self) -> int:
        return sum(group.has_signal for group in self.groups)


class Jobs:
    """The queue of groups that await the owner's rewards or a verdict. It makes validators' jobs.

    `parameters` is the model's count of them, by which a job's deadline allows for loading it.
    """

    def __init__(
        self, pool: Pool, states: GroupStates, parameters: int, clock: Callable[[], float]
    ) -> None:
        self._pool = pool
        self._states = states
        self._parameters = parameters
        self._clock = clock
        self._queued: dict[PendingGroups, None] = {}
        self._requests = Requests[None](clock)
        self._speeds = Speeds(clock)
        # For each validator that has a job: its tokens, and when it was handed out.
        self._begun: dict[str, tuple[int, float]] = {}

    def __iter__(self) -> Iterator[PendingGroups]:
        return iter(list(self._queued))

    def __contains__(self, pending: PendingGroups) -> bool:
        return pending in self._queued

    @property
    def groups(self) -> int:
        return sum(len(pending.groups) for pending in self._queued)

    @property
    def speed(self) -> float:
        """The tokens that the certified validators together check in a second of work."""
        return sum(self._speeds.of(v.invite.key) or 0 for v in self._pool.certified_validators())

    def ungraded(self) -> list[PendingGroups]:
        """Those that wait for the owner's rewards, the most urgent first."""
        ungraded = [each for each in self._queued if each.state is GroupState.UNGRADED]
        return sorted(ungraded, key=lambda each: each.step)

    def expected(self) -> list[PendingGroups]:
        """Those that a verdict can be counted on for. The run must not wait for the others.

        With no certified validator at all, more groups would be of no help, so all are counted on.
        """
        validators = self._pool.certified_validators()
        if not validators:
            return list(self._queued)
        expected: list[PendingGroups] = []
        others = list(self._queued)
        for validator in validators:
            left = []
            for pending in others:
                if _may_check(validator, pending):
                    expected.append(pending)
                else:
                    left.append(pending)
            others = left
        return expected

    def check_room(self, size: int) -> None:
        waiting = {pending.submission for pending in self._queued}
        if sum(len(each.parquet) for each in waiting) + size > _MAX_WAITING_SIZE:
            raise Refused("busy", "too many submissions await a verdict")

    def add(self, pending: PendingGroups, state: GroupState) -> None:
        self._states.move(pending.submission, pending.groups, state)
        self._queued[pending] = None

    def remove(self, pending: PendingGroups) -> None:
        """Take groups out of the queue. The caller moves them on."""
        del self._queued[pending]
        pending.holder = None

    def queue_for_audit(self, pending: PendingGroups, report: Report) -> None:
        pending.report = report
        self._put_back(pending)

    def fail(self, pending: PendingGroups, validator: str) -> bool:
        """Note that its machine could not check these. Returns whether no other is left to try."""
        pending.failures[validator] += 1
        if pending.holder == validator:
            self._put_back(pending)
        if pending.failures[validator] < _MAX_FAILURES:
            return False
        return not any(_may_check(each, pending) for each in self._pool.certified_validators())

    def ask(self, validator: str) -> None:
        """Note a request. A validator at work would not ask, so it hands back its last job."""
        self.release(validator)
        self._requests.add(validator, None)

    def release(self, validator: str) -> None:
        if self._begun.pop(validator, None):
            for pending in self._queued:
                if pending.holder == validator:
                    self._put_back(pending)
                    # The policy of such groups may be gone, and they would come back for ever.
                    pending.failures[validator] += 0 if pending.submission.may_train else 1

    def finish(self, validator: str) -> None:
        """Time a validator's job, whose verdict has come."""
        if validator in self._begun:
            tokens, began = self._begun[validator]
            self._speeds.note(validator, tokens, self._clock() - began)

    def busy_seconds(self, validator: str) -> float:
        """What it should still need for its job."""
        tokens, began = self._begun.get(validator, (0, 0.0))
        speed = self._speeds.of(validator)
        return max(0.0, began + tokens / speed - self._clock()) if tokens and speed else 0.0

    def match(
        self, is_computing: Callable[[str], bool] = lambda _: False
    ) -> dict[str, list[PendingGroups]]:
        """A job for each waiting validator that can have one. Uncertified ones are served first.

        One whose device `is_computing` a gradient would only let the job wait.
        """
        free = [pending for pending in self._queued if self._is_free(pending)]
        if not free:
            return {}
        free.sort(key=lambda each: (not each.submission.may_train, each.step))
        offered = [pending for pending in free if pending.state is GroupState.OFFERED]
        jobs = {}
        waiting = [each for each in self._waiting() if not is_computing(each.invite.key)]
        for validator in sorted(waiting, key=lambda each: each.invite.certified):
            if job := self._assign(validator, free if validator.invite.certified else offered):
                jobs[validator.invite.key] = job
                free = [pending for pending in free if pending not in job]
                offered = [pending for pending in offered if pending not in job]
        return jobs

    def _put_back(self, pending: PendingGroups) -> None:
        """They are never offered to anyone again, so that strangers can delay them only once."""
        self._states.move(pending.submission, pending.groups, GroupState.QUEUED)
        pending.holder = None

    def _waiting(self) -> Iterator[Member]:
        verdicts = [pending.report.verdict for pending in self._queued if pending.report]
        unconfirmed = Counter({each.digest: each.signer for each in verdicts}.values())
        for key in self._requests.open():
            member = self._pool.members.get(key)
            if member is None or member.slashed or member.fault:
                continue
            practice = self._pool.practising(key, "validator")
            if practice and practice.failure:
                continue
            if member.invite.certified or unconfirmed[key] < _MAX_UNCONFIRMED:
                yield member

    def _assign(self, validator: Member, offered: list[PendingGroups]) -> list[PendingGroups]:
        key = validator.invite.key
        job = self._compose(key, [p for p in offered if _may_check(validator, p)])
        if not job or self._would_delay(validator, job, offered):
            return []
        tokens = sum(pending.tokens for pending in job)
        size = sum(len(pending.submission.parquet) for pending in job)
        seconds = _LEAST_SECONDS + size / _SLOWEST_LINE + tokens / _SLOWEST_PREFILL
        seconds += self._parameters / _SLOWEST_LOAD
        for pending in job:
            self._states.move(pending.submission, pending.groups, GroupState.CHECKING)
            pending.holder = key
            pending.deadline = self._clock() + seconds
        self._begun[key] = (tokens, self._clock())
        self._requests.remove(key)
        return job

    def _would_delay(
        self, validator: Member, job: list[PendingGroups], offered: list[PendingGroups]
    ) -> bool:
        """Whether one that generates too is better left to that, as others are so much quicker."""
        own = self._speeds.of(validator.invite.key)
        if not own or "inference" not in validator.heartbeat.roles:
            return False
        able = (each for each in self._pool.certified_validators() if _may_check(each, job[0]))
        best = max((self._speeds.of(each.invite.key) or 0 for each in able), default=0) or own
        own_seconds = sum(pending.tokens for pending in job) / own
        return own_seconds > _QUICKER * sum(pending.tokens for pending in offered) / best

    def _compose(self, validator: str, offered: list[PendingGroups]) -> list[PendingGroups]:
        """The first on offer, and as many more of its policy as fit in one job.

        Groups that its machine has failed on come last, and alone, since one of them may be why.
        """
        untried = [pending for pending in offered if not pending.failures[validator]]
        if not untried:
            return offered[:1]
        first, *others = untried
        job = [first]
        room = _JOB_SECONDS * (self._speeds.of(validator) or 0)
        for pending in others:
            if pending.manifest == first.manifest:
                more = [*job, pending]
                if (
                    len(more) > MAX_JOB_SUBMISSIONS
                    or sum(each.tokens for each in more) > room
                    or sum(len(each.groups) for each in more) > MAX_JOB_GROUPS
                    or sum(len(each.submission.parquet) for each in more) > MAX_FILES_SIZE
                ):
                    break
                job = more
        return job

    def _is_free(self, pending: PendingGroups) -> bool:
        if pending.holder is None:
            return pending.state is not GroupState.UNGRADED
        return not self._pool.is_alive(pending.holder) or self._clock() > pending.deadline


def _may_check(validator: Member, pending: PendingGroups) -> bool:
    key = validator.invite.key
    return (
        key != pending.author
        and pending.grader in validator.heartbeat.rewards
        and pending.failures.get(key, 0) < _MAX_FAILURES
    )
