"""Which of the waiting workers get a lease. This sets the pace of a run. No I/O.

A worker asks when it is ready for more, so a silent key costs nothing. One whose speed is known
gets what `trainer.pool.leasing.pacing` plans for it, and any other a small probe.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from trainer.pool.batches import Batches
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.leasing.leases import IssuedLease, LeaseTable
from trainer.pool.leasing.pacing import LEAST_SIGNAL, Offer, RunView, WorkerView, plan_lease
from trainer.pool.leasing.supply import InFlight, SupplyForecast
from trainer.pool.membership.members import Pool
from trainer.pool.membership.practice import Practice
from trainer.pool.requests import Requests
from trainer.pool.speeds import Speeds
from trainer.pool.steps import Steps

# A key of unknown speed gets as many groups as could have this many tokens, and at least one.
_PROBE_TOKENS = 1024
# Nothing is counted on from a probe, so a crowd of newcomers is let in by a few steps' worth.
_PROBE_SECONDS = 60.0
_PROBED_STEPS = 3
# A speed is forgotten after this many steps or seconds, whichever is later. So even a key that was
# too slow is tried again.
_REMEMBERED_STEPS = 10
_REMEMBERED_SECONDS = 600.0
# One lease is being generated, and the next takes the place of its groups as they end.
_MAX_LEASES = 2
# Submissions that a key may have unchecked. Beyond these, it may have two groups unchecked for each
# that has passed. So a cheat gets no further than it has earned, and slow verdicts idle nobody.
_UNCHECKED_IF_NEW = 2
_UNCHECKED_IF_PROVEN = 4
# With this many batches unchecked, more slots would only make more groups go stale.
_BACKLOG_BATCHES = 20
_LEAST_BACKLOG = 64


@dataclass(frozen=True)
class _Request:
    made: Mapping[int, int]
    at_once: int


class LeaseScheduler:
    """Matches workers' requests with what the open steps lack.

    `longest` is the most tokens that a group can have.
    """

    def __init__(
        self,
        longest: int,
        pool: Pool,
        jobs: Jobs,
        batches: Batches,
        steps: Steps,
        speeds: Speeds,
        leases: LeaseTable,
        clock: Callable[[], float],
    ) -> None:
        self._longest = longest
        self._probe_size = max(1, min(_PROBE_TOKENS // longest, batches.size // 8))
        self._pool = pool
        self._jobs = jobs
        self._batches = batches
        self._steps = steps
        self._speeds = speeds
        self._leases = leases
        self._clock = clock
        self._requests = Requests[_Request](clock)
        self._probed_at = deque[float]()
        self._held_back: dict[str, str] = {}

    def ask(self, key: str, made: Mapping[int, int], at_once: int) -> None:
        """Note a request. The worker gives up any slots but those that it says it has `made`."""
        self._leases.give_up(
            key, lambda lease: lease.slots.stop > self._leases.next_slot(key, lease.step, made)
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
        is_short = bool(self._steps.shortfall(pending))
        self._forget_lost_leases()
        backlog = max(_LEAST_BACKLOG, _BACKLOG_BATCHES * self._batches.size)
        if not is_short or sum(len(each.groups) for each in expected) >= backlog:
            return {}
        supply = SupplyForecast(self._steps, pending, self._in_flight(), self._clock())
        if not supply.lacking(0.0):
            return {}
        return self._serve(supply, expected)

    def _serve(
        self, supply: SupplyForecast, expected: list[PendingGroups]
    ) -> dict[str, IssuedLease]:
        requests = self._requests.open()
        speeds = self._speeds_of({**requests, **self._leases.by_key})
        run = self._view_of_run(speeds, supply)
        unchecked = defaultdict[str, list[PendingGroups]](list)
        for pending in expected:
            unchecked[pending.author].append(pending)
        is_only_practice = self._steps.awaited_practices > 0
        given = {}
        for key, request in requests.items():
            if key not in speeds or not self._pool.members[key].invite.rewards:
                continue
            practice = self._pool.practising(key, "inference")
            if practice and practice.failure:
                continue
            if is_only_practice and not practice:
                self._held_back[key] = "the run starts when the others have practised"
            elif (practice and unchecked[key]) or not self._has_room(key, unchecked[key]):
                self._held_back[key] = "its earlier groups await a verdict"
            elif offer := self._offer(key, request, speeds[key], practice, run):
                if practice:
                    practice.has_begun = True
                    self._pool.edit(key)
                given[key] = self._issue(key, request, offer, speeds[key])
                supply.add(self._as_in_flight(key, given[key]))
        return given

    def _speeds_of(self, keys: Mapping[str, object]) -> dict[str, float]:
        """Of those keys that are at work. It is 0 for one that practises, or is not known."""
        within = max(_REMEMBERED_SECONDS, _REMEMBERED_STEPS * self._steps.pace)
        speeds = {}
        for key in keys:
            if self._pool.is_at_work(key, "inference"):
                is_practising = self._pool.practising(key, "inference")
                speeds[key] = 0.0 if is_practising else self._speeds.of(key, within) or 0.0
        return speeds

    def _view_of_run(self, speeds: Mapping[str, float], supply: SupplyForecast) -> RunView:
        batches, steps = self._batches, self._steps
        return RunView(
            batch_size=batches.size,
            group_tokens=batches.group_tokens,
            signal_share=batches.signal_share,
            total_speed=sum(speeds.values()),
            top_speed=max(speeds.values(), default=0.0),
            pace=steps.pace,
            lacking=supply.lacking,
            due_in=steps.seconds_until,
            stale_in=lambda step: steps.seconds_until(batches.last_use(step)),
        )

    def _offer(
        self, key: str, request: _Request, speed: float, practice: Practice | None, run: RunView
    ) -> Offer | None:
        leases = self._leases.by_key.get(key, [])
        if not speed:
            # A second probe would share its batch with the first, and delay both.
            return None if leases else self._offer_probe(request, practice, run)
        worker = WorkerView(speed, request.at_once, leases, self._busy_seconds(key, speed))
        offer = plan_lease(worker, run)
        if offer is None or offer.count:
            return offer
        if not worker.busy_seconds:
            seconds = run.group_tokens / speed
            self._held_back[key] = f"a group takes it {seconds:.0f} s, and would be stale by then"
        return None

    def _offer_probe(
        self, request: _Request, practice: Practice | None, run: RunView
    ) -> Offer | None:
        now = self._clock()
        while self._probed_at and now - self._probed_at[0] > min(run.pace, _PROBE_SECONDS):
            self._probed_at.popleft()
        if len(self._probed_at) >= _PROBED_STEPS * run.groups_for(run.batch_size):
            return None
        steps = list(run.lacking(run.pace))
        if not steps:
            return None
        self._probed_at.append(now)
        # Until some speed is known, the probes are all that the learner can hope for.
        step = steps[-1] if run.group_tokens and not self._steps.is_awaited else steps[0]
        count = self._probe_size
        if practice:
            count = practice.groups_left(run.group_tokens or self._longest)
        return Offer(step, min(count, request.at_once))

    def _issue(self, key: str, request: _Request, offer: Offer, speed: float) -> IssuedLease:
        now = self._clock()
        first = self._leases.next_slot(key, offer.step, request.made)
        due = None
        if speed:
            seconds = offer.count * self._batches.group_tokens / speed
            due = now + self._busy_seconds(key, speed) + seconds
        lease = IssuedLease(offer.step, range(first, first + offer.count), now, due)
        self._leases.add(key, lease)
        self._requests.remove(key)
        return lease

    def _busy_seconds(self, key: str, speed: float) -> float:
        """The seconds that it still needs for the slots that it has."""
        now = self._clock()
        leases = self._leases.by_key.get(key, [])
        unfilled = sum(self._leases.unfilled(key, lease) for lease in leases)
        until_expected = max((lease.expected_at(now) - now for lease in leases), default=0.0)
        return min(unfilled * self._batches.group_tokens / speed, until_expected)

    def _has_room(self, key: str, unchecked: list[PendingGroups]) -> bool:
        leases = self._leases.by_key.get(key, [])
        if len(leases) >= _MAX_LEASES:
            return False
        submissions = len({pending.submission for pending in unchecked}) + len(leases)
        groups = sum(len(pending.groups) for pending in unchecked)
        groups += sum(len(lease.slots) for lease in leases)
        limit = _UNCHECKED_IF_PROVEN if self._pool.is_proven(key) else _UNCHECKED_IF_NEW
        return submissions < limit or groups < 2 * self._pool.members[key].trust.passed

    def _forget_lost_leases(self) -> None:
        for key in list(self._leases.by_key):
            if self._pool.is_at_work(key, "inference"):
                self._leases.give_up(key, lambda lease: self._batches.is_stale(lease.step))
            else:
                self._leases.keep(key, lambda _: False)

    def _in_flight(self) -> list[InFlight]:
        """A worker cannot overtake itself, so a lone one's late leases and probes count too."""
        is_alone = len({*self._requests.open(), *self._leases.by_key}) == 1
        found = []
        for key, leases in self._leases.by_key.items():
            for lease in leases:
                if is_alone:
                    found.append(replace(self._as_in_flight(key, lease), at=self._clock()))
                elif lease.due is not None:
                    found.append(self._as_in_flight(key, lease))
        return found

    def _as_in_flight(self, key: str, lease: IssuedLease) -> InFlight:
        groups = self._leases.unfilled(key, lease) * max(self._batches.signal_share, LEAST_SIGNAL)
        return InFlight(lease.step, groups, lease.expected_at(self._clock()))
