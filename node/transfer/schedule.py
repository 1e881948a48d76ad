"""Which piece to ask which peer for next. No I/O: it is told the time, and returns decisions.

Sets of pieces are ints with a bit for each, so a choice takes a few machine operations even for
thousands of pieces.
"""

import random
from collections.abc import Callable, Sequence

MAX_REQUESTS = 12
_MAX_REQUESTS_A_PEER = 2
_LONG_PIECE_SECONDS = 0.1
# A peer is slow if the best neighbour is this many times faster.
_SLOWER = 4.0
# With fewer neighbours every uplink is needed, and one lucky probe would idle the rest.
_CROWD = 14
# At the end, a piece is asked for again once another peer could have sent it this many times over.
_OVERDUE = 3.0
_LEAST_OVERDUE_SECONDS = 0.25
# How long a piece that a busy peer turned down is left to the others.
_DEFERRED_SECONDS = 1.0


class Schedule:
    """`speed` gives the bytes a second to expect of a peer: its success rate x its bandwidth."""

    def __init__(
        self, sizes: Sequence[int], missing: int, speed: Callable[[str], float], rng: random.Random
    ) -> None:
        self.missing = missing
        #: When each (peer, piece) that is under way was asked for.
        self.requests: dict[tuple[str, int], float] = {}
        self._sizes = sizes
        self._largest = max(sizes, default=0)
        self._speed = speed
        self._rng = rng
        self._offers: dict[str, int] = {}
        self._deferred: dict[tuple[str, int], float] = {}

    def offer(self, peer: str, pieces: int) -> None:
        """What the peer says it has."""
        self._offers[peer] = pieces

    def forget(self, peer: str) -> None:
        self._offers.pop(peer, None)

    def is_useful(self, peer: str) -> bool:
        return bool(self._offers.get(peer, 0) & self.missing)

    @property
    def is_full(self) -> bool:
        return len(self.requests) >= MAX_REQUESTS

    def next(self, now: float) -> tuple[str, int] | None:
        """A peer, drawn in proportion to its speed, and the rarest piece that it can give."""
        if self.is_full:
            return None
        self._deferred = {pair: until for pair, until in self._deferred.items() if until > now}
        # A busy peer is asked less.
        load = [peer for peer, _ in self.requests] + [*{peer for peer, _ in self._deferred}]
        asked = {peer for peer, _ in self.requests}
        offers = {
            peer: has
            for peer, has in self._offers.items()
            if load.count(peer) < _MAX_REQUESTS_A_PEER
            if peer not in asked or not self._is_one_enough(peer)
        }
        for peer, piece in (*self.requests, *self._deferred):
            if peer in offers:
                offers[peer] &= ~(1 << piece)

        wanted = self.missing & ~sum({1 << piece for _, piece in self.requests})
        if wanted:
            choices = {peer: has & wanted for peer, has in offers.items()}
        else:
            choices = {peer: has & self._overdue(peer, now) for peer, has in offers.items()}
        peers = [peer for peer, pieces in choices.items() if pieces]
        speeds = self._fast_enough(peers) if peers else {}
        if not speeds:
            return None
        (peer,) = self._rng.choices(list(speeds), list(speeds.values()))
        piece = self._any_of(self._rarest(choices[peer]))
        self.requests[peer, piece] = now
        return peer, piece

    def received(self, piece: int) -> list[str]:
        """Returns every peer that was asked for the piece."""
        self.missing &= ~(1 << piece)
        asked = [peer for peer, each in self.requests if each == piece]
        for peer in asked:
            del self.requests[peer, piece]
        return asked

    def failed(self, peer: str, piece: int) -> None:
        """The piece is open again, and the peer's word counts for nothing until it is renewed."""
        self.requests.pop((peer, piece), None)
        self.forget(peer)

    def deferred(self, peer: str, piece: int, now: float) -> None:
        self.requests.pop((peer, piece), None)
        self._deferred[peer, piece] = now + _DEFERRED_SECONDS

    def _is_one_enough(self, peer: str) -> bool:
        """A second request hides the round trip, but then neither piece can be passed on early.

        Among several peers, the others' requests fill that gap.
        """
        return len(self._offers) > 2 and self._largest / self._speed(peer) > _LONG_PIECE_SECONDS

    def _fast_enough(self, peers: list[str]) -> dict[str, float]:
        """In a crowd, slow peers share one request. Left alone, they would end up with all."""
        speeds = {p: self._speed(p) for p, has in self._offers.items() if has & self.missing}
        least = max(speeds.values(), default=0.0) / _SLOWER
        asked = (speeds.get(peer, 0.0) for peer, _ in self.requests)
        if len(self._offers) < _CROWD or all(speed >= least for speed in asked):
            least = 0.0
        return {peer: speeds[peer] for peer in peers if speeds[peer] >= least}

    def _overdue(self, peer: str, now: float) -> int:
        latest: dict[int, float] = {}
        for (_, piece), asked in self.requests.items():
            latest[piece] = max(asked, latest.get(piece, asked))
        speed = self._speed(peer)
        return sum(
            1 << piece
            for piece, asked in latest.items()
            if now - asked > max(_LEAST_OVERDUE_SECONDS, _OVERDUE * self._sizes[piece] / speed)
        )

    def _rarest(self, pieces: int) -> int:
        """Counts the holders of all pieces at once, in binary: one int for each digit."""
        digits = [0] * len(self._offers).bit_length()
        for carry in self._offers.values():
            for place, digit in enumerate(digits):
                digits[place], carry = digit ^ carry, digit & carry
        for digit in reversed(digits):
            pieces = pieces & ~digit or pieces
        return pieces

    def _any_of(self, pieces: int) -> int:
        """Uniformly, by halving: peers that chose alike would have nothing to swap."""
        rank, first, width = self._rng.randrange(pieces.bit_count()), 0, pieces.bit_length()
        while width > 1:
            half = width // 2
            below = (pieces >> first & (1 << half) - 1).bit_count()
            if rank < below:
                width = half
            else:
                rank, first, width = rank - below, first + half, width - half
        return first
