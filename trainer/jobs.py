"""Submissions that await a verdict, and which validator has which. No I/O."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.fields import GiB
from node.protocol.pool import MAX_FILES_SIZE, MAX_JOB_SUBMISSIONS, Submission

_MAX_WAITING_SIZE = 1 * GiB
# After this, a validator that still sends heartbeats is taken to have hung.
_JOB_SECONDS = 1800.0


@dataclass
class Waiting:
    submission: Signed[Submission]
    parquet: bytes
    groups: list[Group]
    validator: str | None = None
    since: float = 0.0


class Jobs:
    def __init__(self, is_alive: Callable[[str], bool], clock: Callable[[], float]) -> None:
        self._waiting: dict[str, Waiting] = {}
        self._is_alive = is_alive
        self._clock = clock

    def __iter__(self) -> Iterator[Waiting]:
        return iter(list(self._waiting.values()))

    def add(self, waiting: Waiting) -> None:
        if sum(len(each.parquet) for each in self) + len(waiting.parquet) > _MAX_WAITING_SIZE:
            raise Refused("busy", "too many submissions await a verdict")
        self._waiting[waiting.submission.digest] = waiting

    def remove(self, waiting: Waiting) -> None:
        del self._waiting[waiting.submission.digest]

    def held_by(self, validator: str, digest: str) -> Waiting | None:
        waiting = self._waiting.get(digest)
        return waiting if waiting and waiting.validator == validator else None

    def release(self, validator: str) -> None:
        for waiting in self:
            if waiting.validator == validator:
                waiting.validator = None

    def available(self, validator: str) -> list[Waiting]:
        """What nobody is checking, and this validator did not write."""
        return [
            each
            for each in self
            if each.submission.signer != validator
            and (
                each.validator is None
                or not self._is_alive(each.validator)
                or self._clock() - each.since > _JOB_SECONDS
            )
        ]

    def assign(self, validator: str) -> list[Waiting]:
        """The submission for the earliest step, and others of its policy that fit in one job."""
        available = sorted(self.available(validator), key=lambda each: each.submission.body.step)
        job: list[Waiting] = []
        size = 0
        for each in available:
            if each.submission.body.manifest == available[0].submission.body.manifest:
                if len(job) == MAX_JOB_SUBMISSIONS or size + len(each.parquet) > MAX_FILES_SIZE:
                    break
                each.validator, each.since = validator, self._clock()
                job.append(each)
                size += len(each.parquet)
        return job
