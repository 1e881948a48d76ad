"""Sequence numbers that rise past all that a key has signed, even after its home has gone back.

Peers ignore a record whose number is not above the last that they saw. A stored count fails when
it is lost or restored from a backup, and the clock fails when it is wrong. So each start goes on
from whichever is higher, and both must fail together to do any harm.
"""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

#: A stored count above this is damage. It leaves 2^56 numbers below the limit of a `Count`.
MAX_STORED = (1 << 62) - (1 << 56)
Stored = Annotated[int, Meta(ge=0, le=MAX_STORED)]

# The year 2100, in nanoseconds. A clock beyond it is ignored: to stop at the limit instead would
# put the numbers where no right clock could ever catch up with them.
_LATEST_CLOCK = 4_102_444_800 * 10**9
# Numbers are stored this many ahead. That is only 1 ms of the clock, so restarts cannot outrun it.
_BLOCK = 1 << 20


class Sequences:
    """The source of a key's sequence numbers.

    `store` must have made a count durable by the time it returns. `now` is in nanoseconds.
    """

    def __init__(self, stored: int, now: int, store: Callable[[int], None]) -> None:
        self._last = max(stored, now if now < _LATEST_CLOCK else 0)
        self._store = store
        self._reserve()

    def next(self) -> int:
        if self._last == self._reserved:
            self._reserve()
        self._last += 1
        return self._last

    def _reserve(self) -> None:
        self._store(self._last + _BLOCK)
        self._reserved = self._last + _BLOCK
