"""One call on its way to the owner: through the best route, and others if that one is slow."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from node.errors import Busy, Refused, Unavailable
from node.net import progress, rpc_queue
from node.net.client import RunClient
from node.net.peers import Peer, Peers
from node.net.ranking import Ranking
from node.protocol.fields import KiB, MiB, short
from node.protocol.pool import MAX_MESSAGE_SIZE
from node.protocol.replies import RpcReply
from node.runtime.concurrency import Condition, task_group

#: A small call gets a second route after three times its usual time, within these bounds.
HEDGE_SECONDS, _LONGEST_HEDGE_SECONDS = 0.5, 10.0
# A large one may stand still for a few ticks, and for as long as the owner takes to read it.
_STILL_TICKS, _READING_RATE = 3, 2 * MiB
# A stranger may only seem to be at work, so it gets no longer than an eighth of 1 Mbit/s needs.
_STRANGERS_RATE = 16 * KiB
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 8.0
_LOOK_SECONDS = 0.25


@dataclass(frozen=True)
class Rpc:
    """A call as its routes see it. `read` raises `Refused` for what is not the owner's reply."""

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


class _Attempt:
    """No other route is asked before it is `due`. Bulk that moves puts that off."""

    task: asyncio.Task[None]

    def __init__(self, rpc: Rpc, patience: float, is_trusted: bool, started: float) -> None:
        self.started = started
        self.due = started + patience
        self.has_moved = False
        self._size = 0
        self._bulk = rpc.bulk
        self._slack = progress.LAG_SECONDS if rpc.brings_files else patience
        rate = progress.LAG_RATE if is_trusted else _STRANGERS_RATE
        self._latest = self.due + rpc.bulk / rate

    def moved(self, size: int) -> None:
        if self._bulk:
            now = time.monotonic()
            bought = size / progress.LAG_RATE if size else self._slack
            due = min(max(now, self.due) + bought, now + self._slack, self._latest)
            self.due = max(self.due, due)
            self._size += size
            self.has_moved |= not size or self._size > progress.SMALL_SIZE


class HedgedRequest:
    """`on_cut_off` is given the cause whenever every known route has failed."""

    def __init__(
        self,
        rpc: Rpc,
        peers: Peers,
        client: RunClient,
        ranking: Ranking,
        on_cut_off: Callable[[str], None],
    ) -> None:
        self._rpc = rpc
        self._peers = peers
        self._client = client
        self._ranking = ranking
        self._on_cut_off = on_cut_off
        self._open: dict[str, _Attempt] = {}
        self._failures: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}
        self._cause = "no relay or owner is known"
        self._won: tuple[str, RpcReply] | None = None
        self._changes = Condition()

    async def run(self) -> tuple[str, RpcReply]:
        """The key of the route that was first, and the owner's reply."""
        async with task_group() as group:
            while self._won is None:
                now = time.monotonic()
                if not self._is_promising(now):
                    self._widen(group, now)
                await self._changes.next(_LOOK_SECONDS)
            for attempt in self._open.values():
                attempt.task.cancel()
        return self._won

    def _is_promising(self, now: float) -> bool:
        def is_suspect(key: str, attempt: _Attempt) -> bool:
            """A held call need not wait out its poll where another call has gone missing."""
            rpc, is_alone = self._rpc, len(self._open) == 1
            is_silent = rpc.is_held and not attempt.has_moved
            is_doubted = self._ranking.is_benched(key) and not self._peers.is_owner(key)
            return is_alone and is_silent and is_doubted

        return any(each.due > now and not is_suspect(key, each) for key, each in self._open.items())

    def _widen(self, group: asyncio.TaskGroup, now: float) -> None:
        rpc, routes = self._rpc, self._peers.towards_owner()
        if all(self._failures[key] for key in (*self._open, *(peer.key for peer in routes))):
            self._on_cut_off(self._cause)
        # A stranger goes first only where its delay shows at once, and a second try is cheap.
        ventures = not (rpc.is_held or rpc.bulk or self._open or self._failures)
        idle = [
            peer
            for peer in self._ranking.order(routes, rpc.kind, ventures)
            if peer.key not in self._open and self._retry_at.get(peer.key, now) <= now
        ]
        idle.sort(key=lambda peer: self._failures[peer.key])
        count = 1
        if idle and len(self._open) >= 2:
            if rpc.bulk:  # More copies would only share the line. The first is furthest on.
                key, last = self._open.popitem()
                last.task.cancel()
                self._fail(key, last, Unavailable(f"peer {short(key)}: it is too slow"))
            elif not any(map(self._peers.is_trusted, self._open)):
                count = 2 * len(self._open)  # One good relay may be among many deaf ones.
        for peer in idle[:count]:
            is_trusted = self._peers.is_trusted(peer.key)
            attempt = _Attempt(rpc, self._patience(peer.key), is_trusted, now)
            attempt.task = group.create_task(self._try(peer, attempt))
            self._open[peer.key] = attempt

    def _patience(self, key: str) -> float:
        rpc, usual = self._rpc, self._ranking.usual_seconds(self._rpc.kind)
        # If it is the owner that is slow, each further copy only adds to its load.
        seconds = min(max(HEDGE_SECONDS, 3 * usual), _LONGEST_HEDGE_SECONDS)
        seconds *= 1 + min(len(self._open), 2)
        size = len(rpc.message)
        if size > progress.SMALL_SIZE:
            seconds += _STILL_TICKS * progress.TICK_SECONDS + size / _READING_RATE
        if rpc.is_held and self._may_be_holding(key):
            seconds += rpc_queue.POLL_SECONDS
        return seconds

    def _may_be_holding(self, key: str) -> bool:
        """Whether to put silence down to the owner, once this route has the held call too."""
        rpc = self._rpc
        if self._peers.is_owner(key):
            return True
        is_proven = any(self._ranking.is_proven(each, rpc.kind) for each in (key, *self._open))
        if rpc.bulk:
            return is_proven or bool(self._open)
        return is_proven and (self._peers.is_trusted(key) or bool(self._open))

    async def _try(self, peer: Peer, attempt: _Attempt) -> None:
        rpc = self._rpc
        wait = rpc_queue.CALL_SECONDS if rpc.bulk else rpc_queue.POLL_SECONDS
        limit = MAX_MESSAGE_SIZE if rpc.brings_files else MiB
        try:
            answer = await self._client.ask(peer, "calls", limit, rpc.message, wait, attempt.moved)
            if answer is None:
                raise Unavailable(f"peer {short(peer.key)}: it carries no calls for this run")
            self._win(peer.key, attempt, rpc.read(answer))
        except Refused as refusal:
            self._fail(peer.key, attempt, self._client.drop(peer, refusal))
        except Unavailable as error:
            self._fail(peer.key, attempt, error)
        self._open.pop(peer.key, None)
        self._changes.notify()

    def _win(self, key: str, winner: _Attempt, reply: RpcReply) -> None:
        rpc = self._rpc
        is_timed = not rpc.is_held and not rpc.bulk
        self._ranking.delivered(key, rpc.kind, is_timed * (time.monotonic() - winner.started))
        if self._won is None:
            self._won = key, reply
            for other, attempt in self._open.items():
                if attempt.started < winner.started:
                    self._ranking.missed(other, rpc.kind, winner.started - attempt.started)

    def _fail(self, key: str, attempt: _Attempt, error: Unavailable) -> None:
        now, self._cause = time.monotonic(), str(error)
        # Each try of a large message fills the line for a moment, even if it is turned away.
        doublings = min(self._failures[key], 8) if self._rpc.bulk else 0
        self._retry_at[key] = now + min(_RETRY_SECONDS * 2**doublings, _LONGEST_RETRY_SECONDS)
        self._failures[key] += 1
        if not (isinstance(error, Busy) and self._peers.is_trusted(key)):
            self._ranking.missed(key, self._rpc.kind, min(now, attempt.due) - attempt.started)
