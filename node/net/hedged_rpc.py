"""One RPC on its way to the owner: by the best route, and by others if that one is slow."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from node.errors import Busy, Refused, Unavailable
from node.net import progress, rpc_queue
from node.net.client import PeerClient
from node.net.hedging import Attempt, HedgedRequest
from node.net.peers import Peer, Peers
from node.protocol.fields import KiB, MiB, short
from node.protocol.pool import MAX_MESSAGE_SIZE
from node.protocol.replies import RpcReply
from node.runtime.concurrency import loop_time

#: A small RPC gets a second route after three times its usual time, within these bounds.
HEDGE_SECONDS = 0.5
_LONGEST_HEDGE_SECONDS = 10.0
# A large one may stand still for a few ticks, and for as long as the owner takes to read it.
_STILL_TICKS = 3
_READING_RATE = 2 * MiB
# An untrusted relay may only seem to be at work, so it gets no longer than 1/8 Mbit/s needs.
_UNTRUSTED_RATE = 16 * KiB
# What a held RPC waits at a relay that has missed something else.
_SUSPECT_SECONDS = 0.25
_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 8.0


@dataclass(frozen=True)
class Rpc:
    """An RPC as its routes see it. `read` raises `Refused` for what is not the owner's reply."""

    message: bytes
    read: Callable[[bytes], RpcReply]
    kind: str
    #: The owner may hold it for a poll, so a deaf route looks like a good one for that long.
    is_held: bool = False
    #: The reply may be large.
    brings_files: bool = False

    @property
    def bulk(self) -> int:
        """The most bytes that it may have to move, or 0 if they are few."""
        if self.brings_files:
            return MAX_MESSAGE_SIZE
        return len(self.message) if len(self.message) > progress.SMALL_SIZE else 0


class _RpcAttempt(Attempt):
    """An attempt whose deadline is put off while its bulk moves."""

    def __init__(self, peer: Peer, now: float, rpc: Rpc, patience: float, is_trusted: bool) -> None:
        super().__init__(peer, now, now + patience)
        self.has_moved = False
        self._size = 0
        self._bulk = rpc.bulk
        self._slack = progress.LAG_SECONDS if rpc.brings_files else patience
        rate = progress.LAG_RATE if is_trusted else _UNTRUSTED_RATE
        self._latest = self.due + rpc.bulk / rate

    def moved(self, size: int) -> None:
        if not self._bulk:
            return
        now = loop_time()
        bought = size / progress.LAG_RATE if size else self._slack
        due = min(max(now, self.due) + bought, now + self._slack, self._latest)
        self.due = max(self.due, due)
        self._size += size
        if not size or self._size > progress.SMALL_SIZE:
            self.has_moved = True


class HedgedRpc(HedgedRequest[_RpcAttempt]):
    """The policy for an RPC, which tries the relays and the owner until one brings the reply.

    `on_cut_off` is given the cause whenever every known route has failed.
    """

    def __init__(
        self, rpc: Rpc, peers: Peers, client: PeerClient, on_cut_off: Callable[[str], None]
    ) -> None:
        super().__init__(peers.changes)
        self._rpc = rpc
        self._peers = peers
        self._policy = peers.policy
        self._ranking = peers.ranking
        self._client = client
        self._on_cut_off = on_cut_off
        self._failures: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}
        self._cause = "no relay or owner is known"
        self._won: tuple[str, RpcReply] | None = None

    async def run(self) -> tuple[str, RpcReply]:
        """The key of the route that was first, and the owner's reply."""
        await self.hedge()
        assert self._won
        return self._won

    def is_over(self) -> bool:
        return self._won is not None

    def due(self, attempt: _RpcAttempt) -> float:
        """A held RPC need not wait out its poll where something else has gone missing."""
        key = attempt.peer.key
        is_silent = self._rpc.is_held and not attempt.has_moved and len(self.open) == 1
        if is_silent and self._ranking.of(key).is_benched() and not self._policy.is_owner(key):
            return min(attempt.due, attempt.started + _SUSPECT_SECONDS)
        return attempt.due

    def next_choice_at(self, now: float) -> float:
        retries = [at for at in self._retry_at.values() if at > now]
        return min([self._peers.next_route_at(now), *retries])

    def choose(self, now: float) -> list[_RpcAttempt]:
        rpc = self._rpc
        routes = {peer.key: peer for peer in self._peers.towards_owner()}
        if all(self._failures[key] for key in (*self.open, *routes)):
            self._on_cut_off(self._cause)
        # An untrusted relay goes first only where its delay shows at once, and a retry is cheap.
        ventures = not (rpc.is_held or rpc.bulk or self.open or self._failures)
        idle = [
            key
            for key in self._ranking.order(routes, rpc.kind, ventures)
            if key not in self.open and self._retry_at.get(key, now) <= now
        ]
        idle.sort(key=lambda key: self._failures[key])
        count = 1
        if idle and len(self.open) >= 2:
            if rpc.bulk:  # More copies would only share the line. The first is furthest on.
                last = next(reversed(self.open.values()))
                self.give_up(last)
                self._fail(last, Unavailable(f"peer {short(last.peer.key)}: it is too slow"))
            elif not any(map(self._policy.is_trusted, self.open)):
                count = 2 * len(self.open)  # One good relay may be among many deaf ones.
        return [
            _RpcAttempt(routes[key], now, rpc, self._patience(key), self._policy.is_trusted(key))
            for key in idle[:count]
        ]

    async def ask(self, attempt: _RpcAttempt) -> None:
        rpc, peer = self._rpc, attempt.peer
        wait = rpc_queue.RPC_SECONDS if rpc.bulk else rpc_queue.POLL_SECONDS
        limit = MAX_MESSAGE_SIZE if rpc.brings_files else MiB
        try:
            answer = await self._client.ask(peer, "calls", limit, rpc.message, wait, attempt.moved)
            if answer is None:
                raise Unavailable(f"peer {short(peer.key)}: it carries no RPCs for this run")
            self._win(attempt, rpc.read(answer))
        except Refused as refusal:
            self._fail(attempt, self._client.drop(peer, refusal))
        except Unavailable as error:
            self._fail(attempt, error)

    def _patience(self, key: str) -> float:
        rpc = self._rpc
        usual = self._ranking.usual_seconds(rpc.kind)
        seconds = min(max(HEDGE_SECONDS, 3 * usual), _LONGEST_HEDGE_SECONDS)
        # If it is the owner that is slow, each further copy only adds to its load.
        seconds *= 1 + min(len(self.open), 2)
        size = len(rpc.message)
        if size > progress.SMALL_SIZE:
            seconds += _STILL_TICKS * progress.TICK_SECONDS + size / _READING_RATE
        if rpc.is_held and self._may_be_holding(key):
            seconds += rpc_queue.POLL_SECONDS
        return seconds

    def _may_be_holding(self, key: str) -> bool:
        """Whether to put silence down to the owner, once this route has the held RPC too."""
        rpc = self._rpc
        if self._policy.is_owner(key):
            return True
        is_proven = any(self._ranking.of(each).is_proven(rpc.kind) for each in (key, *self.open))
        if rpc.bulk:
            return is_proven or bool(self.open)
        return is_proven and (self._policy.is_trusted(key) or bool(self.open))

    def _win(self, winner: _RpcAttempt, reply: RpcReply) -> None:
        rpc = self._rpc
        seconds = 0.0 if rpc.is_held or rpc.bulk else loop_time() - winner.started
        self._ranking.delivered(winner.peer.key, rpc.kind, seconds)
        if self._won is None:
            self._won = winner.peer.key, reply
            for key, attempt in self.open.items():
                if attempt.started < winner.started:
                    self._ranking.missed(key, rpc.kind, winner.started - attempt.started)

    def _fail(self, attempt: _RpcAttempt, error: Unavailable) -> None:
        now = loop_time()
        key = attempt.peer.key
        self._cause = str(error)
        # Each try of a large message fills the line for a moment, even if it is turned away.
        doublings = min(self._failures[key], 8) if self._rpc.bulk else 0
        self._retry_at[key] = now + min(_RETRY_SECONDS * 2**doublings, _LONGEST_RETRY_SECONDS)
        self._failures[key] += 1
        if not (isinstance(error, Busy) and self._policy.is_trusted(key)):
            self._ranking.missed(key, self._rpc.kind, min(now, attempt.due) - attempt.started)
