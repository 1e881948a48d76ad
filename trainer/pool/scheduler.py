"""Which worker gets how many slots, in which step. This sets the pace of a run. No I/O.

A worker asks when it is ready for more, so a silent key costs nothing. It gets a part of a step in
proportion to its measured speed, so that fast and slow machines finish theirs together. A step
counts on a lease only while no waiting worker could do the same much sooner. A lease that
comes late is not wasted for that, as its groups move on to a later step.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trainer.pool.batches import Batches
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.leases import IssuedLease, LeaseTable
from trainer.pool.members import Pool
from trainer.pool.practice import Practice
from trainer.pool.requests import Requests
from trainer.pool.slots import Slots
from trainer.pool.speeds import Speeds
from trainer.pool.steps import Steps
from trainer.pool.supply import InFlight, SupplyForecast

# However few groups have had signal lately, slots are opened as if this share would.
_LEAST_SIGNAL = 0.05
# A key of unknown speed gets as many groups as could have this many tokens, and at least one.
_PROBE_TOKENS = 1024
# Nothing is counted on from a probe, so a crowd of newcomers is let in by a few steps' worth.
_PROBE_SECONDS, _PROBED_STEPS = 60.0, 3
# A speed is forgotten after this many steps or seconds, whichever is later. So even a key that was
# too slow is tried again.
_REMEMBERED_STEPS, _REMEMBERED_SECONDS = 10, 600.0
# A worker does what another was given only if it is this many times quicker about it.
_QUICKER = 2.0
# One lease is being generated, and the next takes the place of its groups as they end.
_MAX_SCHEDULER = 2
# A worker gets the next when this part of the first is left. Before that, it gets only the rest of
# its share in the same step: more would delay the first, and be better placed later.
_LEAD = 0.5
# Submissions that a key may have unchecked. Beyond these, it may have two groups unchecked for each
# that has passed. So a cheat gets no further than it has earned, and slow verdicts idle nobody.
_UNCHECKED_IF_NEW, _UNCHECKED_IF_PROVEN = 2, 4
# With this many batches unchecked, more slots would only make more groups go stale.
_BACKLOG_BATCHES, _LEAST_BACKLOG = 20, 64


@dataclass(frozen=True)
class _Request:
    made: Mapping[int, int]
    at_once: int


class LeaseScheduler:
    """`longest` is the most tokens that a group can have."""

    def __init__(
        self,
        groups_per_step: int,
        longest: int,
        pool: Pool,
        slots: Slots,
        jobs: Jobs,
        batches: Batches,
        steps: Steps,
        speeds: Speeds,
        leases: LeaseTable,
        clock: Callable[[], float],
    ) -> None:
        self._groups_per_step = groups_per_step
        self._longest = longest
        self._probe = max(1, min(_PROBE_TOKENS // longest, groups_per_step // 8))
        self._pool = pool
        self._slots = slots
        self._jobs = jobs
        self._batches = batches
        self._steps = steps
        self._speeds = speeds
        self._clock = clock
        self._requests = Requests[_Request](clock)
        self._leases = leases
        self._probed = deque[float]()
        self._held_back: dict[str, str] = {}

    def ask(self, key: str, made: Mapping[int, int], at_once: int) -> None:
        """`made` is how many slots of each step it has generated. It gives up any others."""
        self._leases.give_up(
            key, lambda lease: lease.slots.stop > self._next_slot(key, lease.step, made)
        )
        self._requests.add(key, _Request(made, at_once))

    def why_none(self, key: str) -> str:
        """Why this key in particular got no slots, if it was not just that none were needed."""
        return self._held_back.get(key, "")

    def match(self) -> dict[str, IssuedLease]:
        """Give slots to as many of the waiting workers as the open steps have a use for."""
        self._held_back = {}
        expected = self._jobs.expected()
        pending = self._steps.pending(expected)
        short = self._steps.shortfall(pending)
        self._tidy()
        backlog = max(_LEAST_BACKLOG, _BACKLOG_BATCHES * self._groups_per_step)
        if not short or sum(len(each.groups) for each in expected) >= backlog:
            return {}
        supply = SupplyForecast(self._steps, pending, self._coming(), self._clock())
        if not supply.lacking(0.0):
            return {}
        return self._serve(self._requests.open(), supply, expected)

    def _serve(
        self, requests: dict[str, _Request], supply: SupplyForecast, expected: list[PendingGroups]
    ) -> dict[str, IssuedLease]:
        within = max(_REMEMBERED_SECONDS, _REMEMBERED_STEPS * self._steps.pace)
        keys = [
            key
            for key in {**requests, **self._leases.by_key}
            if self._pool.is_at_work(key, "inference")
        ]
        speeds = {key: self._speeds.of(key, within) or 0.0 for key in keys}
        practices = {key: each for key in keys if (each := self._pool.practising(key, "inference"))}
        speeds |= dict.fromkeys(practices, 0.0)
        total, fastest = sum(speeds.values()), max(speeds.values(), default=0.0)
        unchecked = defaultdict[str, list[PendingGroups]](list)
        for pending in expected:
            unchecked[pending.author].append(pending)
        given, is_only_practice = {}, self._steps.awaited_practices > 0
        for key, request in requests.items():
            if key not in speeds or not self._pool.members[key].invite.rewards:
                continue
            practice = practices.get(key)
            if practice and practice.failure:
                continue
            if is_only_practice and not practice:
                self._held_back[key] = "the run starts when the others have practised"
                continue
            if (practice and key in unchecked) or not self._has_room(key, unchecked.get(key, [])):
                self._held_back[key] = "its earlier groups await a verdict"
                continue
            if speed := speeds[key]:
                offer = self._offer(key, request, supply, speed, total, fastest)
            elif key in self._leases.by_key:
                continue  # A second probe would share its batch with the first, and delay both.
            else:
                offer = self._offer_probe(request, supply, practice)
            if offer and practice:
                practice.has_begun = True
                self._pool.edit(key)
            if offer:
                given[key] = lease = self._lease(key, request, *offer, speed)
                supply.add(self._as_coming(key, lease))
        return given

    def _offer(
        self,
        key: str,
        request: _Request,
        supply: SupplyForecast,
        speed: float,
        total: float,
        fastest: float,
    ) -> tuple[int, int] | None:
        """A step, and a number of slots in it. `total` is the speed of all the workers."""
        each, busy = self._batches.group_tokens / speed, self._busy_for(key, speed)
        most = self._groups_for(max(supply.lacking(0.0).values(), default=0))
        share = math.ceil(self._groups_for(self._groups_per_step) * speed / total)
        count = min(share, request.at_once, most)
        lacking = supply.lacking(_QUICKER * (busy + count * each))
        steps = list(lacking)
        if not steps:
            return None

        def would_delay(step: int) -> bool:
            groups = self._groups_for(lacking[step])
            others = self._batches.group_tokens * max(groups / total, 1 / fastest)
            own = busy + each * max(1, min(count, groups * speed / total))
            return own > max(self._steps.seconds_until(step), _QUICKER * others)

        # The first step that it would not hold up, or else the one whose groups last longest.
        step = next(itertools.filterfalse(would_delay, steps), steps[-1])
        for lease in self._leases.by_key.get(key, ()):
            if busy > _LEAD * len(lease.slots) * each:
                count = min(count, max(0, share - len(lease.slots))) if lease.step == step else 0
        count = min(count, self._groups_for(lacking[step]))
        if fastest > _QUICKER * speed:
            until_stale = self._steps.seconds_until(self._batches.last_use(step))
            count = min(count, int(max(0.0, max(until_stale, self._steps.pace) - busy) / each))
        if not count and not busy:
            self._held_back[key] = f"a group takes it {each:.0f} s, and would be stale by then"
        return (step, count) if count else None

    def _offer_probe(
        self, request: _Request, supply: SupplyForecast, practice: Practice | None
    ) -> tuple[int, int] | None:
        now, pace = self._clock(), self._steps.pace
        while self._probed and now - self._probed[0] > min(pace, _PROBE_SECONDS):
            self._probed.popleft()
        if len(self._probed) >= _PROBED_STEPS * self._groups_for(self._groups_per_step):
            return None
        steps = list(supply.lacking(pace))
        if not steps:
            return None
        self._probed.append(now)
        # Until some speed is known, the probes are all that the learner can hope for.
        step = steps[-1] if self._batches.group_tokens and not self._steps.is_awaited else steps[0]
        each = self._batches.group_tokens or self._longest
        return step, min(practice.groups_left(each) if practice else self._probe, request.at_once)

    def _lease(
        self, key: str, request: _Request, step: int, count: int, speed: float
    ) -> IssuedLease:
        now, first = self._clock(), self._next_slot(key, step, request.made)
        due = None
        if speed:
            due = now + self._busy_for(key, speed) + count * self._batches.group_tokens / speed
        lease = IssuedLease(step, range(first, first + count), now, due)
        self._slots.allow(key, step, lease.slots.stop)
        self._leases.add(key, lease)
        self._requests.remove(key)
        return lease

    def _busy_for(self, key: str, speed: float) -> float:
        """The seconds that it still needs for the slots that it has."""
        now, leases = self._clock(), self._leases.by_key.get(key, [])
        whole = (
            sum(self._leases.unfilled(key, g) for g in leases) * self._batches.group_tokens / speed
        )
        return min(whole, max((lease.expected_at(now) - now for lease in leases), default=0.0))

    def _has_room(self, key: str, unchecked: list[PendingGroups]) -> bool:
        leases = self._leases.by_key.get(key, [])
        if len(leases) >= _MAX_SCHEDULER:
            return False
        submissions = len({pending.submission for pending in unchecked}) + len(leases)
        groups = sum(len(each.groups) for each in unchecked) + sum(len(g.slots) for g in leases)
        limit = _UNCHECKED_IF_PROVEN if self._pool.is_proven(key) else _UNCHECKED_IF_NEW
        return submissions < limit or groups < 2 * self._pool.members[key].trust.passed

    def _tidy(self) -> None:
        for key in list(self._leases.by_key):
            if not self._pool.is_at_work(key, "inference"):
                self._leases.keep(key, lambda _: False)
            else:
                self._leases.give_up(key, lambda lease: self._batches.is_stale(lease.step))

    def _coming(self) -> list[InFlight]:
        leases = ((key, lease) for key, own in self._leases.by_key.items() for lease in own)
        return [self._as_coming(key, lease) for key, lease in leases if lease.due is not None]

    def _as_coming(self, key: str, lease: IssuedLease) -> InFlight:
        groups = self._leases.unfilled(key, lease) * max(self._batches.signal_share, _LEAST_SIGNAL)
        return InFlight(lease.step, groups, lease.expected_at(self._clock()))

    def _next_slot(self, key: str, step: int, made: Mapping[int, int]) -> int:
        claimed = min(made.get(step, 0), self._slots.allowed(key, step))
        return max(claimed, self._slots.filled(key, step))

    def _groups_for(self, with_signal: float) -> int:
        return math.ceil(with_signal / max(self._batches.signal_share, _LEAST_SIGNAL))
