"""The order in which to ask routes, by what each has delivered. No I/O.

The owner and the relays that it names are trusted. Any other relay is a stranger, which spares the
owner if it works. Keys are free, so to punish each bad stranger is not enough: the time that they
have cost is added up, and strangers go first only while it is a small share of all time.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from node.bounded import keep_newest
from node.net.peers import MAX_PEERS, Peer, Peers

# A second lost is made up for by this many in which no chances are taken.
_PAYBACK = 20.0
# What may be lost before that, and the least that a miss is taken to have cost.
_FORGIVEN_SECONDS = 0.5
# An honest relay's extra hop is no loss.
_HOP_SECONDS = 0.02
# Beside a relay that is this quick, a better one is not worth looking for.
_QUICK_SECONDS = 0.1
_LONGEST_SECONDS = 3600.0
_MAX_MISSES = 6
_AVERAGING = 0.3


@dataclass
class _History:
    #: For each kind that it delivered when it was last asked, the seconds that it takes.
    seconds: dict[str, float] = field(default_factory=dict)
    has_delivered: bool = False
    misses: int = 0
    benched_until: float = -math.inf


class Ranking:
    """A `kind` is whatever a relay can tell apart, and so be deaf to."""

    def __init__(self, peers: Peers, clock: Callable[[], float] = time.monotonic) -> None:
        self._peers = peers
        self._clock = clock
        self._histories: dict[str, _History] = {}
        self._paid_back_at = -math.inf

    def order(self, routes: list[Peer], kind: str, ventures: bool = False) -> list[Peer]:
        """The surest first. If the caller `ventures`, a stranger may go before it."""
        order = sorted(routes, key=lambda peer: self._doubt(peer.key, kind))
        may_venture = self._paid_back_at <= self._clock() + _PAYBACK * _FORGIVEN_SECONDS
        if order and ventures and may_venture and not self._peers.named_relays():
            others = [peer for peer in order[1:] if not self.is_benched(peer.key)]
            surest = order[0].key
            if not self._peers.is_owner(surest):
                is_slow = self._of(surest).seconds.get(kind, 0.0) > _QUICK_SECONDS
                others = [peer for peer in others if is_slow and not self.is_proven(peer.key, kind)]
            if others:
                order.insert(0, order.pop(order.index(others[0])))
        return order

    def is_proven(self, key: str, kind: str) -> bool:
        return kind in self._of(key).seconds

    def is_benched(self, key: str) -> bool:
        return self._of(key).benched_until > self._clock()

    def usual_seconds(self, kind: str, without: str = "") -> float:
        """What the quickest route takes, or 0 if none has delivered."""
        others = (history for key, history in self._histories.items() if key != without)
        return min((each.seconds[kind] for each in others if kind in each.seconds), default=0.0)

    def delivered(self, key: str, kind: str, seconds: float = 0.0) -> None:
        """Leave out `seconds` where they say nothing of the route."""
        history = self._renew(key)
        before = history.seconds.get(kind, seconds)
        history.seconds[kind] = before + _AVERAGING * (seconds - before)
        history.has_delivered, history.benched_until = True, -math.inf
        history.misses = max(0, history.misses - 1)
        self._charge(key, seconds - self.usual_seconds(kind, without=key) - _HOP_SECONDS)

    def missed(self, key: str, kind: str, lost: float = 0.0) -> None:
        """It failed, or was overtaken by one that was asked `lost` seconds later."""
        history = self._renew(key)
        history.seconds.pop(kind, None)
        rest = _PAYBACK * max(lost, _FORGIVEN_SECONDS) * 2**history.misses
        history.benched_until = self._clock() + min(rest, _LONGEST_SECONDS)
        history.misses = min(history.misses + 1, _MAX_MISSES)
        self._charge(key, lost)

    def _charge(self, key: str, lost: float) -> None:
        if lost > 0 and not self._peers.is_trusted(key):
            now = self._clock()
            due = max(now, self._paid_back_at) + _PAYBACK * lost
            self._paid_back_at = min(due, now + _LONGEST_SECONDS)

    def _doubt(self, key: str, kind: str) -> tuple[float, ...]:
        history, is_trusted = self._of(key), self._peers.is_trusted(key)
        return (
            not (is_trusted or history.has_delivered),
            self.is_benched(key),
            not is_trusted,
            self._peers.is_owner(key),
            history.seconds.get(kind, math.inf),
            history.misses,
        )

    def _of(self, key: str) -> _History:
        return self._histories.get(key) or _History()

    def _renew(self, key: str) -> _History:
        self._histories[key] = history = self._histories.pop(key, None) or _History()
        keep_newest(self._histories, 2 * MAX_PEERS)
        return history
