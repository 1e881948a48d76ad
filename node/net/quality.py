"""How well each peer has served this node, and so in which order to ask them. No I/O.

For a download, as in SHARDCAST, a peer is expected to give its success rate x its bandwidth. Both
are moving averages that start from a probe, and both heal, so that a peer with a bad spell is tried
again.

A hedged request goes by what the peer has delivered and missed of each `kind`. A kind is whatever a
relay can tell apart, and so be deaf to: heads, blobs, or one kind of RPC.

An untrusted relay spares the owner if it works. Keys are free, so to punish each bad one is not
enough: the time that they have cost is added up, and they go first only while it is a small share
of all time.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from node.net.peer_policy import PeerPolicy
from node.runtime.concurrency import loop_time

_AVERAGING = 0.3
_HEALING = 0.01
_ASSUMED_BANDWIDTH = 1e6
# Anything smaller measures the round trip, and would make a fast peer look slow.
_LEAST_TIMED_SIZE = 32_000
_LONGEST_REST_SECONDS = 32
# A miss counts against its own kind for this long, whatever else the peer delivers. Manifests come
# one after another, so a frozen peer would otherwise cost a wait for each step of a catch-up.
_LAG_SECONDS = 60.0
# A second lost is made up for by this many in which no chances are taken.
_PAYBACK = 20.0
# What may be lost before that, and the least that a miss is taken to have cost.
_FORGIVEN_SECONDS = 0.5
# An honest relay's extra hop is no loss.
_HOP_SECONDS = 0.02
# Beside a relay that is this quick, a better one is not worth looking for.
_QUICK_SECONDS = 0.1
_LONGEST_BENCH_SECONDS = 3600.0
_MAX_MISSES = 6


@dataclass
class PeerQuality:
    """All that this node has seen of how one peer serves."""

    #: Requests in a row that got no answer. The peer is not asked while it rests after one.
    failures: int = 0
    rests_until: float = -math.inf
    #: When it last answered, or brought its own record.
    heard_at: float = -math.inf
    success: float = 1.0
    bandwidth: float | None = None

    #: For each kind that it delivered when it was last asked, the seconds that it takes.
    seconds: dict[str, float] = field(default_factory=dict)
    #: For each kind that it missed when it was last asked, when that was.
    missed_at: dict[str, float] = field(default_factory=dict)
    has_delivered: bool = False
    #: A miss puts it behind the others until this time, or until it next delivers.
    benched_until: float = -math.inf
    misses: int = 0

    def succeeded(self) -> None:
        self.failures = 0
        self.rests_until = -math.inf
        self.heard_at = loop_time()

    def failed(self) -> None:
        now = loop_time()
        self.success *= 1 - _AVERAGING
        if self.rests_until <= now:  # Requests that fail together count once.
            self.rests_until = now + min(2**self.failures, _LONGEST_REST_SECONDS)
            self.failures += 1

    def delivered(self, kind: str, seconds: float) -> None:
        before = self.seconds.get(kind, seconds)
        self.seconds[kind] = before + _AVERAGING * (seconds - before)
        self.missed_at.pop(kind, None)
        self.has_delivered = True
        self.benched_until = -math.inf
        self.misses = max(0, self.misses - 1)

    def missed(self, kind: str, lost: float) -> None:
        now = loop_time()
        self.seconds.pop(kind, None)
        self.missed_at[kind] = now
        bench = _PAYBACK * max(lost, _FORGIVEN_SECONDS) * 2**self.misses
        self.benched_until = now + min(bench, _LONGEST_BENCH_SECONDS)
        self.misses = min(self.misses + 1, _MAX_MISSES)

    def is_proven(self, kind: str) -> bool:
        return kind in self.seconds

    def is_benched(self) -> bool:
        return self.benched_until > loop_time()

    def lags(self, kind: str) -> bool:
        return kind in self.missed_at and loop_time() - self.missed_at[kind] < _LAG_SECONDS


class Ranking:
    """The quality of each peer in the address book, and what follows from comparing them."""

    def __init__(self, policy: PeerPolicy, on_miss: Callable[[], None]) -> None:
        self._policy = policy
        self._on_miss = on_miss
        self._qualities: dict[str, PeerQuality] = {}
        self._paid_back_at = -math.inf

    def of(self, key: str) -> PeerQuality:
        """What is noted of a peer that has been forgotten is not kept."""
        return self._qualities.get(key) or PeerQuality()

    def renew(self, key: str) -> PeerQuality:
        """For a peer's new record. Its line may be another, but what it has missed still counts."""
        self._qualities[key] = replace(
            self.of(key),
            failures=0,
            rests_until=-math.inf,
            heard_at=-math.inf,
            success=1.0,
            bandwidth=None,
        )
        return self._qualities[key]

    def forget(self, key: str) -> None:
        self._qualities.pop(key, None)

    def speed(self, key: str) -> float:
        """The bytes a second to expect. Always positive."""
        quality = self._qualities.get(key)
        if quality is None:
            return 1.0
        speed = quality.success * (quality.bandwidth or _ASSUMED_BANDWIDTH)
        return speed if speed > 1.0 else 1.0

    def transferred(self, quality: PeerQuality, size: int, seconds: float) -> None:
        """Note a piece or a probe that came whole. Every other peer heals a little."""
        if size < _LEAST_TIMED_SIZE:
            return
        rate = size / max(seconds, 1e-6)
        before = quality.bandwidth or rate
        quality.bandwidth = bandwidth = before + _AVERAGING * (rate - before)
        quality.success += _AVERAGING * (1 - quality.success)
        for other in self._qualities.values():
            if other.success < 1.0:
                other.success = min(1.0, other.success + _HEALING)
            if other.bandwidth is not None and other.bandwidth < bandwidth:
                other.bandwidth += _HEALING * (bandwidth - other.bandwidth)

    def order(self, keys: Iterable[str], kind: str, ventures: bool = False) -> list[str]:
        """The surest first. If the caller `ventures`, an untrusted relay may go before it."""
        order = sorted(keys, key=lambda key: self._doubt(key, kind))
        if order and ventures and (venture := self._venture(order, kind)):
            order.remove(venture)
            order.insert(0, venture)
        return order

    def usual_seconds(self, kind: str, without: str = "") -> float:
        """What the quickest peer takes, or 0 if none has delivered."""
        times = (
            quality.seconds[kind]
            for key, quality in self._qualities.items()
            if kind in quality.seconds and key != without
        )
        return min(times, default=0.0)

    def delivered(self, key: str, kind: str, seconds: float = 0.0) -> None:
        """Leave out `seconds` where they say nothing of the peer."""
        self.of(key).delivered(kind, seconds)
        if seconds > _HOP_SECONDS:
            self._add_loss(key, seconds - self.usual_seconds(kind, without=key) - _HOP_SECONDS)

    def missed(self, key: str, kind: str, lost: float = 0.0) -> None:
        """It failed, or was overtaken by one that was asked `lost` seconds later."""
        self.of(key).missed(kind, lost)
        self._add_loss(key, lost)
        self._on_miss()

    def _venture(self, order: list[str], kind: str) -> str | None:
        """The relay that is worth a try before the surest one, if any is."""
        may_lose_more = self._paid_back_at <= loop_time() + _PAYBACK * _FORGIVEN_SECONDS
        if not may_lose_more or self._policy.named_relays():
            return None
        surest, *others = order
        if not self._policy.is_owner(surest):
            if self.of(surest).seconds.get(kind, 0.0) <= _QUICK_SECONDS:
                return None
            others = [key for key in others if not self.of(key).is_proven(kind)]
        for key in others:
            if not self.of(key).is_benched() and not self.of(key).lags(kind):
                return key
        return None

    def _add_loss(self, key: str, lost: float) -> None:
        if lost > 0 and not self._policy.is_trusted(key):
            now = loop_time()
            due = max(now, self._paid_back_at) + _PAYBACK * lost
            self._paid_back_at = min(due, now + _LONGEST_BENCH_SECONDS)

    def _doubt(self, key: str, kind: str) -> tuple[float, ...]:
        quality = self.of(key)
        is_trusted = self._policy.is_trusted(key)
        return (
            not (is_trusted or quality.has_delivered),
            quality.is_benched(),
            not is_trusted,
            self._policy.is_owner(key),
            quality.seconds.get(kind, math.inf),
            quality.misses,
        )
