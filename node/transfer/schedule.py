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
    """What a download lacks, who offers it, and what is under way.

    `speed` gives the bytes a second to expect of a peer: its success rate x its bandwidth.
    """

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

    def may_ask_now(self, peer: str) -> bool:
        """False if `next` would surely ask the peer for nothing. It is far cheaper than that."""
        return not self.is_full and self.is_useful(peer)

    @property
    def is_full(self) -> bool:
        return len(self.requests) >= MAX_REQUESTS

    def next(self, now: float) -> tuple[str, int] | None:
        """A peer, drawn in proportion to its speed, and the rarest piece that it can give."""
        if self.is_full:
            return None
        if self._deferred:
            self._deferred = {pair: until for pair, until in self._deferred.items() if until > now}
        speeds = self._free_peers()
        choices = self._choices(speeds, now) if speeds else {}
        if not choices:
            return None
        (peer,) = self._rng.choices(list(choices), [speeds[peer] for peer in choices])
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

    def _free_peers(self) -> dict[str, float]:
        """The speed of each peer that has something to give, and may be given another request."""
        missing = self.missing
        speeds = {peer: self._speed(peer) for peer, has in self._offers.items() if has & missing}
        if not speeds:
            return {}
        asked = [peer for peer, _ in self.requests]
        busy = {peer for peer, _ in self._deferred}
        least = self._least_speed(speeds, asked)
        return {
            peer: speed
            for peer, speed in speeds.items()
            if speed >= least
            if peer not in asked or self._may_ask_again(speed, asked.count(peer), peer in busy)
        }

    def _least_speed(self, speeds: dict[str, float], asked: list[str]) -> float:
        """In a crowd, slow peers share one request. Left alone, they would end up with all."""
        if len(self._offers) >= _CROWD:
            least = max(speeds.values()) / _SLOWER
            for peer in asked:
                if speeds.get(peer, 0.0) < least:
                    return least
        return 0.0

    def _may_ask_again(self, speed: float, requests: int, is_busy: bool) -> bool:
        """A second request hides the round trip, but then neither piece can be passed on early.

        Among several peers, the others' requests fill that gap. A busy peer is asked less.
        """
        if requests >= (_MAX_REQUESTS_A_PEER - 1 if is_busy else _MAX_REQUESTS_A_PEER):
            return False
        return len(self._offers) <= 2 or self._largest / speed <= _LONG_PIECE_SECONDS

    def _choices(self, speeds: dict[str, float], now: float) -> dict[str, int]:
        """The pieces that each of these peers may be asked for, if there are any."""
        offers = {peer: self._offers[peer] for peer in speeds}
        for peer, piece in (*self.requests, *self._deferred):
            if peer in offers:
                offers[peer] &= ~(1 << piece)
        # `requests` is in the order of asking, so each piece is left with its latest time.
        under_way = {piece: asked for (_, piece), asked in self.requests.items()}
        unasked = self.missing
        for piece in under_way:
            unasked &= ~(1 << piece)
        choices = {}
        for peer, has in offers.items():
            pieces = has & (unasked or self._overdue(under_way, speeds[peer], now))
            if pieces:
                choices[peer] = pieces
        return choices

    def _overdue(self, under_way: dict[int, float], speed: float, now: float) -> int:
        return sum(
            1 << piece
            for piece, asked in under_way.items()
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
        rank = self._rng.randrange(pieces.bit_count())
        first, width = 0, pieces.bit_length()
        while width > 1:
            half = width // 2
            below = (pieces >> first & (1 << half) - 1).bit_count()
            if rank < below:
                width = half
            else:
                rank -= below
                first += half
                width -= half
        return first
