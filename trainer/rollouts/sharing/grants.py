"""The slots that workers were given and have not yet filled, and when to expect them. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from node.bounded import keep_newest
from trainer.pool.seats import MAX_MEMBERS
from trainer.rollouts.slots import Slots
from trainer.rollouts.speeds import Speeds


@dataclass(frozen=True)
class Grant:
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


class Grants:
    def __init__(self, slots: Slots, speeds: Speeds, clock: Callable[[], float]) -> None:
        self.by_key: dict[str, list[Grant]] = {}
        self._slots = slots
        self._speeds = speeds
        self._clock = clock
        self._last_arrival: dict[str, float] = {}

    def add(self, key: str, grant: Grant) -> None:
        self.by_key.setdefault(key, []).append(grant)

    def arrived(self, key: str, step: int, opened_at: float) -> float:
        """For a submission that has filled its slots. Returns the seconds that it took its key."""
        now, own = self._clock(), [each for each in self.by_key.get(key, ()) if each.step == step]
        began = own[0].since if own else opened_at
        seconds = now - max(began, self._last_arrival.pop(key, began))
        self._last_arrival[key] = now
        keep_newest(self._last_arrival, MAX_MEMBERS)
        self.keep(key, lambda grant: self.unfilled(key, grant) > 0)
        return seconds

    def give_up(self, key: str, is_lost: Callable[[Grant], bool]) -> None:
        """The time that they were held for counts against the key's speed."""
        if lost := [grant for grant in self.by_key.get(key, ()) if is_lost(grant)]:
            if any(grant.due for grant in lost):
                self._speeds.note(key, 0, self._clock() - lost[0].since)
            self.keep(key, lambda grant: grant not in lost)

    def keep(self, key: str, stays: Callable[[Grant], bool]) -> None:
        if staying := [grant for grant in self.by_key.get(key, ()) if stays(grant)]:
            self.by_key[key] = staying
        else:
            self.by_key.pop(key, None)

    def unfilled(self, key: str, grant: Grant) -> int:
        return grant.slots.stop - max(grant.slots.start, self._slots.filled(key, grant.step))
