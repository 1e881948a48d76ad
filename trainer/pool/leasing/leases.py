"""The slots that workers were given and have not yet filled, and when to expect them. No I/O."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from node.bounded import keep_newest
from trainer.pool.membership.admission_limits import MAX_MEMBERS
from trainer.pool.slots import Slots
from trainer.pool.speeds import Speeds

# Each filled lease counts for this much of the one after it.
_DECAY = 0.7


@dataclass(frozen=True)
class IssuedLease:
    """Slots of one key. `due` is when they should have arrived, if its speed is known."""

    step: int
    slots: range
    since: float
    due: float | None

    def expected_at(self, now: float) -> float:
        """One that is overdue is taken to need as long again as it has had."""
        if self.due is None:
            return math.inf
        return self.due if now <= self.due else now + (now - self.since)


@dataclass(frozen=True)
class _Timing:
    """A key's filled leases, of which the last was filled at `until`."""

    seconds: float = 0.0
    groups: float = 0.0
    until: float = -math.inf


class LeaseTable:
    """The open leases by key. It times each worker by those that it fills."""

    def __init__(self, slots: Slots, speeds: Speeds, clock: Callable[[], float]) -> None:
        self.by_key: dict[str, list[IssuedLease]] = {}
        self._slots = slots
        self._speeds = speeds
        self._clock = clock
        self._timings: dict[str, _Timing] = {}

    def add(self, key: str, lease: IssuedLease) -> None:
        self._slots.allow(key, lease.step, lease.slots.stop)
        self.by_key.setdefault(key, []).append(lease)

    def next_slot(self, key: str, step: int, made: Mapping[int, int]) -> int:
        """The first slot of a key's next lease. `made` is its own count of each step's."""
        claimed = min(made.get(step, 0), self._slots.allowed(key, step))
        return max(claimed, self._slots.filled(key, step))

    def arrived(self, key: str, step: int, groups: int, opened_at: float) -> float:
        """Note a submission that has filled its slots. Returns the seconds that a group takes it.

        Groups arrive in bursts, behind the longest of a batch, and two leases may share a batch.
        So only whole leases are timed, and several together. Before the first, it returns 0.
        """
        own = [each for each in self.by_key.get(key, ()) if each.step == step]
        filled = [len(lease.slots) for lease in own if self.unfilled(key, lease) <= 0]
        timing = self._timings.pop(key, _Timing())
        if filled or not own:
            now = self._clock()
            began = self.by_key[key][0].since if own else opened_at
            timing = _Timing(
                _DECAY * timing.seconds + now - max(began, timing.until),
                _DECAY * timing.groups + (sum(filled) or groups),
                now,
            )
        self._timings[key] = timing
        keep_newest(self._timings, MAX_MEMBERS)
        self.keep(key, lambda lease: self.unfilled(key, lease) > 0)
        return timing.seconds / timing.groups if timing.groups else 0.0

    def give_up(self, key: str, is_lost: Callable[[IssuedLease], bool]) -> None:
        """End leases that will not be filled. Their time counts against the key's speed."""
        if lost := [lease for lease in self.by_key.get(key, ()) if is_lost(lease)]:
            if any(lease.due for lease in lost):
                self._speeds.note(key, 0, self._clock() - lost[0].since)
            self.keep(key, lambda lease: lease not in lost)

    def keep(self, key: str, stays: Callable[[IssuedLease], bool]) -> None:
        if staying := [lease for lease in self.by_key.get(key, ()) if stays(lease)]:
            self.by_key[key] = staying
        else:
            self.by_key.pop(key, None)

    def unfilled(self, key: str, lease: IssuedLease) -> int:
        return lease.slots.stop - max(lease.slots.start, self._slots.filled(key, lease.step))
