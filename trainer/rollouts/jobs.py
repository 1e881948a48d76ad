"""Groups that await a verdict, and which validator has which. No I/O."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.fields import GiB
from node.protocol.pool import (
    MAX_FILES_SIZE,
    MAX_JOB_GROUPS,
    MAX_JOB_SUBMISSIONS,
    Finding,
    Invite,
    Job,
    Submission,
    Verdict,
)
from trainer.pool.members import Pool

_MAX_WAITING_SIZE = 1 * GiB
# After this, a certified validator that still sends heartbeats is taken to have hung.
_JOB_SECONDS = 1800.0
# An uncertified validator's time for a job. Any machine worth waiting for prefills faster.
_UNCERTIFIED_SECONDS, _UNCERTIFIED_TOKENS_A_SECOND, _MAX_UNCERTIFIED_SECONDS = 5.0, 200, 120.0
# An uncertified validator gets no job while this many of its verdicts await confirmation.
_MAX_UNCONFIRMED = 2


@dataclass(eq=False)
class PendingSubmission:
    """A submission whose outcome is open. `doubt` is why one of its groups was dropped."""

    record: Signed[Submission]
    invite: Invite
    parquet: bytes
    doubt: str = ""


@dataclass(frozen=True)
class Report:
    """A validator's findings on some pending groups, and the records that bind it to them."""

    job: Signed[Job]
    verdict: Signed[Verdict]
    findings: tuple[Finding, ...]


@dataclass(eq=False)
class PendingGroups:
    """Those groups of a submission that go the same way. A `report` awaits its confirmation."""

    submission: PendingSubmission
    groups: list[Group]
    for_uncertified: bool
    report: Report | None = None
    holder: str | None = None
    deadline: float = math.inf

    @property
    def author(self) -> str:
        return self.submission.record.signer

    @property
    def step(self) -> int:
        return self.submission.record.body.step

    @property
    def manifest(self) -> str:
        return self.submission.record.body.manifest


class Jobs:
    def __init__(self, pool: Pool, clock: Callable[[], float]) -> None:
        #: The validators that are waiting for a job.
        self.idle: set[str] = set()
        self._queued: list[PendingGroups] = []
        self._pool = pool
        self._clock = clock

    def __iter__(self) -> Iterator[PendingGroups]:
        return iter(list(self._queued))

    @property
    def groups(self) -> int:
        return sum(len(pending.groups) for pending in self._queued)

    def submissions(self, author: str | None = None) -> set[PendingSubmission]:
        return {pending.submission for pending in self._queued if author in (None, pending.author)}

    def check_room(self, size: int) -> None:
        if sum(len(each.parquet) for each in self.submissions()) + size > _MAX_WAITING_SIZE:
            raise Refused("busy", "too many submissions await a verdict")

    def add(self, pending: PendingGroups) -> None:
        self._queued.append(pending)

    def remove(self, pending: PendingGroups) -> None:
        self._queued.remove(pending)
        pending.holder = None

    def release(self, validator: str) -> None:
        for pending in self._queued:
            if pending.holder == validator:
                pending.holder = None

    def available(self, validator: str) -> list[PendingGroups]:
        """What nobody is checking, less what a certified validator can leave to idle others."""
        members = self._pool.members
        invite = members[validator].invite
        free = [
            pending
            for pending in self._queued
            if self._is_free(pending) and self._may(invite, pending)
        ]
        if not invite.certified:
            return free if self._has_room(validator) else []
        idle = [members[key].invite for key in self.idle if self._has_room(key)]
        others = [each for each in idle if not each.certified]
        return [pending for pending in free if not any(self._may(each, pending) for each in others)]

    def assign(self, validator: str) -> list[PendingGroups]:
        """The groups of the earliest step, and others of their policy that fit in one job."""
        available = sorted(self.available(validator), key=lambda pending: pending.step)
        job: list[PendingGroups] = []
        size = groups = 0
        for pending in available:
            if pending.manifest == available[0].manifest:
                size, groups = size + len(pending.submission.parquet), groups + len(pending.groups)
                if size > MAX_FILES_SIZE or groups > MAX_JOB_GROUPS:
                    break
                job.append(pending)
        del job[MAX_JOB_SUBMISSIONS:]
        seconds = _JOB_SECONDS
        if not self._pool.members[validator].invite.certified:
            tokens = sum(len(g.prompt) + g.token_count for pending in job for g in pending.groups)
            seconds = _UNCERTIFIED_SECONDS + tokens / _UNCERTIFIED_TOKENS_A_SECOND
            seconds = min(seconds, _MAX_UNCERTIFIED_SECONDS)
        for pending in job:
            # One uncertified validator has one try, so that strangers can delay a group only once.
            pending.for_uncertified = False
            pending.holder, pending.deadline = validator, self._clock() + seconds
        return job

    def _is_free(self, pending: PendingGroups) -> bool:
        holder = pending.holder
        return holder is None or not self._pool.is_alive(holder) or self._clock() > pending.deadline

    def _may(self, validator: Invite, pending: PendingGroups) -> bool:
        author = pending.submission.invite
        return (
            validator.key != author.key
            and (validator.certified or pending.for_uncertified)
            and set(author.rewards) <= set(validator.rewards)
        )

    def _has_room(self, validator: str) -> bool:
        verdicts = [pending.report.verdict for pending in self._queued if pending.report]
        unconfirmed = {verdict.digest for verdict in verdicts if verdict.signer == validator}
        return len(unconfirmed) < _MAX_UNCONFIRMED and not self._pool.members[validator].slashed
