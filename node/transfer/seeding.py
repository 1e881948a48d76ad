"""Has an origin send each piece once before any twice. No I/O.

Downloaders choose the rarest piece, but cannot see what others are in the middle of taking.
"""

from collections.abc import Callable

from node.errors import Busy
from node.runtime.concurrency import loop_time

# Repeats wait only while first copies keep leaving, and never until a download would give up.
_LEAST_WAIT_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 8.0
# Where a piece leaves faster than this, the uplink is not worth sparing at the end.
_QUICK_SECONDS = 0.25


class Seeding:
    """Which pieces of one part have yet to leave the origin, and when repeats may follow."""

    def __init__(self, pieces: int, clock: Callable[[], float] = loop_time) -> None:
        self._unsent = set(range(pieces))
        self._clock = clock
        self._leaving: dict[int, float] = {}
        self._usual_seconds = 0.0
        self._repeats_from = 0.0

    def take(self, piece: int, passes_on: bool) -> bool:
        """Whether it is the first copy for a peer that serves. May raise `Busy` for a repeat."""
        if piece not in self._unsent and self._clock() < self._repeats_from:
            raise Busy("another peer has this piece; ask for one that none has")
        is_first = passes_on and piece in self._unsent
        if is_first:
            self._unsent.remove(piece)
            self._leaving[piece] = self._clock()
            self._put_off_repeats()
        return is_first

    def left(self, piece: int, is_whole: bool) -> None:
        """Note the end of a first copy's transfer."""
        seconds = self._clock() - self._leaving.pop(piece)
        if is_whole:
            self._usual_seconds = seconds
            self._put_off_repeats()
        else:
            self._unsent.add(piece)

    def _put_off_repeats(self) -> None:
        """To pass a piece on to the others takes about as long as it took to get it."""
        wait = self._usual_seconds * (2 if self._unsent or self._leaving else 1)
        if self._unsent:
            wait = max(wait, _LEAST_WAIT_SECONDS)
        elif self._usual_seconds < _QUICK_SECONDS:
            wait = 0.0
        self._repeats_from = self._clock() + min(wait, _LONGEST_WAIT_SECONDS)
