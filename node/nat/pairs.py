"""Which links a node keeps, and which peers it has given up on for now. No I/O."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from node.bounded import keep_newest
from node.nat.link import Link

# With every place taken, the link that has carried least makes room this often.
_TURNOVER_SECONDS = 60.0
# A pause doubles with each failure in a row. Routers do not change, but a busy peer does.
UNPUNCHABLE_SECONDS = 600.0
BUSY_SECONDS = 4.0
_MAX_DOUBLINGS = 4
_MAX_REMEMBERED = 4096


class LinkTable:
    """Links by their peer's key."""

    def __init__(self, size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.links: dict[str, Link] = {}
        self._size = size
        self._clock = clock
        self._last_turnover = -math.inf

    def has_room(self, promised: int = 0) -> bool:
        is_due = self._clock() - self._last_turnover >= _TURNOVER_SECONDS
        places = self._size + 1 if is_due else self._size
        return len(self.links) + promised < places

    def put(self, key: str, link: Link) -> None:
        if key not in self.links and len(self.links) >= self._size:
            idlest = min(self.links, key=lambda each: self.links[each].carried)
            self.links.pop(idlest).close()
            self._last_turnover = self._clock()
            for each in self.links.values():
                each.carried //= 2
        if key in self.links:
            self.links[key].close()
        self.links[key] = link

    def remove(self, key: str, link: Link) -> None:
        if self.links.get(key) is link:
            del self.links[key]


@dataclass
class _Pause:
    #: Of the peer's record. A newer one may come from another network.
    sequence: int | None
    until: float
    failures: int
    has_worked: bool = False


class PunchBackoff:
    """The peers to which a hole punch has failed, and until when not to try again."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._pauses: dict[str, _Pause] = {}

    def __len__(self) -> int:
        """The peers that punching has lately failed to reach."""
        soon = self._clock() + BUSY_SECONDS * 2**_MAX_DOUBLINGS
        return sum(pause.until > soon for pause in self._pauses.values())

    def holds(self, key: str, sequence: int) -> bool:
        pause = self._pauses.get(key)
        if pause is None:
            return False
        if pause.sequence is None:
            pause.sequence = sequence
        return pause.sequence >= sequence and pause.until > self._clock()

    def failed(self, key: str, sequence: int | None, seconds: float) -> None:
        """A pair that has had a link gets a second try at once."""
        before = self._pauses.pop(key, None) or _Pause(sequence, 0.0, 0)
        seconds = BUSY_SECONDS if before.has_worked else seconds
        until = self._clock() + seconds * 2 ** min(before.failures, _MAX_DOUBLINGS)
        self._note(key, _Pause(sequence, until, before.failures + 1))

    def worked(self, key: str) -> None:
        self._note(key, _Pause(None, 0.0, 0, has_worked=True))

    def forget(self) -> None:
        self._pauses.clear()

    def _note(self, key: str, pause: _Pause) -> None:
        self._pauses[key] = pause
        keep_newest(self._pauses, _MAX_REMEMBERED)
