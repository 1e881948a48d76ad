"""Which machine has which samples of the update in hand. No I/O.

The owner's device works through the samples from the front. Friends get stretches from the back,
sized so that all end together. The samples of a job that is late or lost are free again, and the
first gradient to cover a sample is the one that counts.

An audit is a job on samples that the owner computes too. It is only compared, and never waited for.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from node.model.gradient import Gradient
from node.protocol.gradients import MAX_JOB_TOKENS, WeightedSample
from node.protocol.run import Policy
from trainer.pool.gradients.division import Pace, divide
from trainer.pool.gradients.friends import Friends
from trainer.pool.gradients.own_part import OwnPart
from trainer.pool.gradients.tally import OWN, Tally
from trainer.pool.membership.members import Pool
from trainer.pool.requests import Requests

# A job is late after this many times its expected time, and these seconds more.
_PATIENCE = 1.25
_GRACE_SECONDS = 0.5
# A job that was never delivered is timed as if it had taken at least this many times as long.
_MISSED = 1.5
# An audit has about this many tokens, which is enough to time a GPU by.
_AUDIT_TOKENS = 2048
# Its policy may be gone after this many steps.
_AUDIT_STEPS = 2
# A gradient that is this many times as long as any recent update's is computed again.
_SUSPECT = 10.0
_RECENT_UPDATES = 8


@dataclass(eq=False)
class Audit:
    """Some samples of an update, and the sketch of the owner's gradient once it has that."""

    tally: Tally
    places: list[int]
    expected: NDArray[np.float64] | None = None


@dataclass(eq=False)
class IssuedJob:
    """The samples that a friend was given. It should have delivered at `due`."""

    key: str
    tally: Tally
    policy: Policy
    places: list[int]
    since: float
    due: float = math.inf
    deadline: float = math.inf
    is_late: bool = False
    audit: Audit | None = None

    @property
    def samples(self) -> list[WeightedSample]:
        return [self.tally.samples[place] for place in self.places]


class GradientJobs:
    """Shares out one update at a time. `policies` are the published ones, by their steps."""

    def __init__(
        self,
        pool: Pool,
        friends: Friends,
        policies: Callable[[], Mapping[int, Policy]],
        clock: Callable[[], float],
    ) -> None:
        self.own = OwnPart(clock)
        #: The job that each friend has, by its key.
        self.issued: dict[str, IssuedJob] = {}
        self._pool = pool
        self._friends = friends
        self._policies = policies
        self._clock = clock
        self._requests = Requests[None](clock)
        self._tally: Tally | None = None
        # The audit whose samples the owner has yet to take, and those that friends have yet to get.
        self._own_audit: Audit | None = None
        self._audits: dict[str, Audit] = {}
        self._norms = deque[float](maxlen=_RECENT_UPDATES)
        # By key, the lengths of this update's gradients that were refused.
        self._refused: dict[str, float] = {}

    @property
    def has_friends(self) -> bool:
        return bool(self._friends.at_work())

    @property
    def machines(self) -> int:
        """Those that take gradients, with the owner's."""
        return 1 + len(self._friends.at_work())

    @property
    def waits_for_lines(self) -> bool:
        """Whether the owner has done its part, and each friend should by now only be sending."""
        jobs = self._of(self._tally) if self._tally and not self.own.holds else []
        paces = [self._friends[job.key].timings.pace for job in jobs]
        return bool(jobs) and all(
            pace and self._clock() - job.since > job.tally.cost_of(job.places) / pace.speed
            for job, pace in zip(jobs, paces, strict=True)
        )

    def is_computing(self, key: str) -> bool:
        """Whether a step waits for this member's device."""
        return key in self.issued and not self.issued[key].audit

    def ask(self, key: str, failure: str = "") -> None:
        """Note a request. A friend at work would not ask, so it hands back its last job."""
        job = self.issued.pop(key, None)
        self._friends.meet(key)
        if failure:
            self._friends.fail(key, failure)
        elif job and not job.audit:
            self._missed(job)
        self._requests.add(key, None)

    def begin(self, tally: Tally) -> None:
        self._tally = tally
        self._own_audit = None
        self._audits = {
            key: audit
            for key, audit in self._audits.items()
            if audit.expected is not None and tally.step - audit.tally.step < _AUDIT_STEPS
        }
        # In a later update, rounding may move a ratio across its clip and so change the gradient.
        if tally.number == 0 and (places := _to_audit(tally)):
            due = [key for key in self._friends.at_work() if self._friends.is_due(key)]
            if due := [key for key in due if key not in self._audits and key not in self.issued]:
                self._own_audit = Audit(tally, places)
                self._audits |= dict.fromkeys(due, self._own_audit)

    def end(self) -> None:
        """Once the tally is whole. Whatever the owner still holds must have been handed in."""
        assert self._tally
        assert self._tally.total
        self._review(self._tally)
        self.own.end_update()
        if math.isfinite(norm := self._tally.total.norm):
            self._norms.append(norm)
            for key, refused in self._refused.items():
                if not math.isfinite(refused):
                    self._friends.strike(key, "was not finite, and the update's without it was")
                elif refused > _SUSPECT * norm:
                    self._friends.strike(key, f"was {refused / norm:.3g} times the whole update's")
        self._refused = {}
        self._tally = None

    def match(self, busy_seconds: Callable[[str], float] = lambda _: 0.0) -> list[IssuedJob]:
        """A job for each waiting friend that is to have one. Its device is busy for some more."""
        asking = self._requests.open()
        waiting = [key for key in self._friends.at_work() if key in asking]
        paces = {}
        for key in waiting:
            friend = self._friends[key]
            if (pace := friend.timings.pace) and friend.has_passed and key not in self._audits:
                paces[key] = Pace(pace.speed, pace.delay + busy_seconds(key))
        jobs = [job for key in waiting if (job := self._audit_for(key))]
        tally, own = self._tally, self.own.pace
        if tally and own and tally.step in self._policies():
            jobs += self._divide(tally, own, paces)
        for job in jobs:
            self.issued[job.key] = job
            self._requests.remove(job.key)
        return jobs

    def next_own(self) -> list[int]:
        """The owner's next samples. With none it hands in what it holds, or else it waits."""
        tally = self._tally
        assert tally
        if audit := self._own_audit:
            chunk = [] if self.own.holds else audit.places
        else:
            free = self._free(tally)
            late = {place for job in self._of(tally) if job.is_late for place in job.places}
            chunk = self.own.next_chunk(tally, free, late, self.machines)
        self.own.begin(tally, chunk)
        return chunk

    def hand_in(self, gradient: Gradient) -> None:
        """The sum over what the owner holds."""
        tally = self._tally
        assert tally
        places, self.own.holds = self.own.holds, []
        if tally.wants(places):
            tally.count(OWN, places, gradient)
        if audit := self._own_audit:
            self._own_audit = None
            if 0 < gradient.norm < math.inf:
                audit.expected = gradient.sketch
            else:
                self._audits = {k: each for k, each in self._audits.items() if each is not audit}

    def seconds_to_wait(self) -> float:
        """Until the next job is late."""
        deadlines = [job.deadline for job in self.issued.values() if not job.is_late]
        return max(0.0, min(deadlines, default=math.inf) - self._clock())

    def note_piece(self, job: IssuedJob) -> None:
        """Its device is done and its line is moving, so the next piece is worth waiting for."""
        pace = self._friends[job.key].timings.pace
        job.deadline = max(job.deadline, self._clock() + (pace.delay if pace else 0.0))

    def receive(self, job: IssuedJob, gradient: Gradient, seconds: float) -> None:
        """Take in a friend's gradient, on which its device has spent so many seconds."""
        key, tally = job.key, job.tally
        if self.issued.get(key) is not job:
            return
        del self.issued[key]
        friend = self._friends[key]
        friend.failures.clear()
        friend.timings.note(tally.cost_of(job.places), seconds, self._clock() - job.since - seconds)
        if job.audit:
            assert job.audit.expected is not None
            sketch = gradient.sketch if math.isfinite(gradient.norm) else gradient.sketch * math.nan
            if self._friends.audit(key, sketch, job.audit.expected):
                self._credit(job)
        elif not math.isfinite(gradient.norm) or self._is_suspect(gradient):
            self._refused[key] = gradient.norm
            friend.has_passed = False
        elif tally.wants(job.places) and not self._pool.members[key].slashed:
            tally.count(key, job.places, gradient)
            self._credit(job)

    def _is_suspect(self, gradient: Gradient) -> bool:
        return bool(self._norms) and gradient.norm > _SUSPECT * max(self._norms)

    def _audit_for(self, key: str) -> IssuedJob | None:
        audit = self._audits.get(key)
        policy = self._policies().get(audit.tally.step) if audit else None
        if not (audit and policy) or audit.expected is None:
            return None
        del self._audits[key]
        return IssuedJob(key, audit.tally, policy, audit.places, self._clock(), audit=audit)

    def _divide(self, tally: Tally, own: Pace, paces: Mapping[str, Pace]) -> list[IssuedJob]:
        free = self._free(tally)[::-1] if paces else []
        if not free:
            return []
        now = self._clock()
        earliest = max((job.due - now for job in self._of(tally) if not job.is_late), default=0.0)
        costs = [tally.costs[place] for place in free]
        # A job's file has each sample's whole prompt, so its limit is turned into one on costs.
        largest = MAX_JOB_TOKENS * min(tally.costs[p] / tally.samples[p].length for p in free)
        jobs = []
        for key, stretch in divide(costs, own, paces, earliest, largest).items():
            places = free[stretch.start : stretch.stop][::-1]
            seconds = paces[key].seconds_for(tally.cost_of(places))
            deadline = now + _PATIENCE * seconds + _GRACE_SECONDS
            policy = self._policies()[tally.step]
            jobs.append(IssuedJob(key, tally, policy, places, now, now + seconds, deadline))
            self._friends[key].is_in_use = True
        return jobs

    def _free(self, tally: Tally) -> list[int]:
        """The samples that nobody is counted on for."""
        self._review(tally)
        taken = {place for job in self._of(tally) if not job.is_late for place in job.places}
        if self._own_audit:
            taken.update(self._own_audit.places)
        if tally.wants(self.own.holds):
            taken.update(self.own.holds)
        return tally.uncounted(but=taken)

    def _review(self, tally: Tally) -> None:
        """Find the jobs that have become late, and end those that another has made useless."""
        for job in self._of(tally):
            is_gone = not self._pool.is_at_work(job.key, "inference")
            job.is_late |= is_gone or self._clock() >= job.deadline
            if not tally.wants(job.places):
                del self.issued[job.key]
                if job.is_late:
                    self._missed(job)

    def _of(self, tally: Tally) -> list[IssuedJob]:
        return [job for job in self.issued.values() if job.tally is tally and not job.audit]

    def _missed(self, job: IssuedJob) -> None:
        timings = self._friends[job.key].timings
        if pace := timings.pace:
            factor = max(_MISSED, (self._clock() - job.since) / (job.due - job.since))
            timings.note(pace.speed, factor, factor * pace.delay)

    def _credit(self, job: IssuedJob) -> None:
        tokens = sum(len(each.tokens) for each in job.samples)
        self._pool.edit(job.key).count(credit=tokens, gradient_tokens=tokens)


def _to_audit(tally: Tally) -> list[int]:
    """A few samples of one sign, whose gradients can neither cancel nor be lost in rounding."""
    samples = tally.samples
    enough = min(_AUDIT_TOKENS, sum(tally.costs) / 8)
    places: list[int] = []
    best = max(samples, key=lambda each: abs(each.advantage)).advantage
    for place, sample in enumerate(samples):
        if sample.advantage * best > 0 and tally.cost_of(places) < enough:
            places.append(place)
    return places
