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
# A volunteer's time for a job. Any machine that is worth waiting for prefills faster.
_VOLUNTEER_SECONDS, _VOLUNTEER_TOKENS_A_SECOND, _MAX_VOLUNTEER_SECONDS = 5.0, 200, 120.0
# A volunteer gets no job while this many of its verdicts await a certified validator.
_MAX_UNCONFIRMED = 2


@dataclass(eq=False)
class Arrival:
    """A submission whose outcome is open. `doubt` is why one of its groups was dropped."""

    submission: Signed[Submission]
    invite: Invite
    parquet: bytes
    doubt: str = ""


@dataclass(frozen=True)
class Report:
    """A validator's findings on one case, and the records that bind it to them."""

    job: Signed[Job]
    verdict: Signed[Verdict]
    findings: tuple[Finding, ...]


@dataclass(eq=False)
class Case:
    """Those groups of a submission that go the same way. `report` is a volunteer's, to confirm."""

    arrival: Arrival
    groups: list[Group]
    for_volunteers: bool
    report: Report | None = None
    holder: str | None = None
    deadline: float = math.inf

    @property
    def author(self) -> str:
        return self.arrival.submission.signer

    @property
    def step(self) -> int:
        return self.arrival.submission.body.step

    @property
    def manifest(self) -> str:
        return self.arrival.submission.body.manifest


class Jobs:
    def __init__(self, pool: Pool, clock: Callable[[], float]) -> None:
        #: The validators that are waiting for a job.
        self.idle: set[str] = set()
        self._cases: list[Case] = []
        self._pool = pool
        self._clock = clock

    def __iter__(self) -> Iterator[Case]:
        return iter(list(self._cases))

    @property
    def groups(self) -> int:
        return sum(len(case.groups) for case in self._cases)

    def arrivals(self, author: str | None = None) -> set[Arrival]:
        return {case.arrival for case in self._cases if author in (None, case.author)}

    def check_room(self, size: int) -> None:
        if sum(len(each.parquet) for each in self.arrivals()) + size > _MAX_WAITING_SIZE:
            raise Refused("busy", "too many submissions await a verdict")

    def add(self, case: Case) -> None:
        self._cases.append(case)

    def remove(self, case: Case) -> None:
        self._cases.remove(case)
        case.holder = None

    def release(self, validator: str) -> None:
        for case in self._cases:
            if case.holder == validator:
                case.holder = None

    def available(self, validator: str) -> list[Case]:
        """What nobody is checking, less what a certified validator can leave to idle volunteers."""
        members = self._pool.members
        invite = members[validator].invite
        free = [case for case in self._cases if self._is_free(case) and self._may(invite, case)]
        if not invite.certified:
            return free if self._has_room(validator) else []
        idle = [members[key].invite for key in self.idle if self._has_room(key)]
        volunteers = [each for each in idle if not each.certified]
        return [case for case in free if not any(self._may(each, case) for each in volunteers)]

    def assign(self, validator: str) -> list[Case]:
        """The case for the earliest step, and others of its policy that fit in one job."""
        available = sorted(self.available(validator), key=lambda case: case.step)
        job: list[Case] = []
        size = groups = 0
        for case in available:
            if case.manifest == available[0].manifest:
                size, groups = size + len(case.arrival.parquet), groups + len(case.groups)
                if size > MAX_FILES_SIZE or groups > MAX_JOB_GROUPS:
                    break
                job.append(case)
        del job[MAX_JOB_SUBMISSIONS:]
        seconds = _JOB_SECONDS
        if not self._pool.members[validator].invite.certified:
            tokens = sum(len(g.prompt) + g.token_count for case in job for g in case.groups)
            seconds = _VOLUNTEER_SECONDS + tokens / _VOLUNTEER_TOKENS_A_SECOND
            seconds = min(seconds, _MAX_VOLUNTEER_SECONDS)
        for case in job:
            # One volunteer has one try, so that strangers can delay a group only once.
            case.for_volunteers = False
            case.holder, case.deadline = validator, self._clock() + seconds
        return job

    def _is_free(self, case: Case) -> bool:
        holder = case.holder
        return holder is None or not self._pool.is_alive(holder) or self._clock() > case.deadline

    def _may(self, validator: Invite, case: Case) -> bool:
        author = case.arrival.invite
        return (
            validator.key != author.key
            and (validator.certified or case.for_volunteers)
            and set(author.rewards) <= set(validator.rewards)
        )

    def _has_room(self, volunteer: str) -> bool:
        verdicts = [case.report.verdict for case in self._cases if case.report]
        unconfirmed = {verdict.digest for verdict in verdicts if verdict.signer == volunteer}
        return len(unconfirmed) < _MAX_UNCONFIRMED and not self._pool.members[volunteer].slashed
