"""Fetches one part of a checkpoint from several peers at once, as `Schedule` directs."""

import asyncio
import random
from collections.abc import Callable, Sequence

from node.errors import Busy, Refused, Unavailable
from node.net.client import PeerClient
from node.net.peers import Peer, Peers
from node.net.rpc_queue import POLL_SECONDS
from node.protocol.envelope import Signed
from node.protocol.fields import Blob, Bytes, KiB, MiB, digest_of, short
from node.protocol.manifest import Manifest, Part, Shard
from node.runtime.concurrency import Condition, loop_time, task_group
from node.transfer.codecs.shard import unpack
from node.transfer.neighbours import MAX_NEIGHBOURS, Neighbours
from node.transfer.schedule import Schedule
from node.transfer.store import PieceStore

PROBE_SIZE = 64 * KiB
# Below this it is not worth probing peers, nor looking for more unless it takes long.
_LARGE = 32 * MiB
_LONG_SECONDS = 0.5
# On a faster link, packing and unpacking a shard takes longer than the bytes that it saves.
_PACK_BELOW_RATE = 40 * MiB
_TICK_SECONDS = 0.1
_PAST_SECONDS = 1.0
#: With nothing received and nothing under way for this long, the download gives up.
PATIENCE_SECONDS = 10.0

#: Called with the bytes that are here, and the bytes in all.
Progress = Callable[[int, int], None]


class Download:
    """One download. Each piece is checked on arrival, stored, and served on from that moment."""

    def __init__(
        self,
        store: PieceStore,
        peers: Peers,
        client: PeerClient,
        manifest: Signed[Manifest],
        part: Part,
        missing: Sequence[Blob],
    ) -> None:
        self._store = store
        self._peers = peers
        self._client = client
        self._manifest = manifest
        self._path = f"checkpoints/{manifest.digest}/{part}"
        self._pieces = manifest.body.pieces(part)
        lacking = {piece.digest for piece in missing}
        wanted = sum(1 << n for n, piece in enumerate(self._pieces) if piece.digest in lacking)
        sizes = [piece.size for piece in self._pieces]
        rng = random.Random(random.getrandbits(64))  # So that one seed repeats a simulation.
        self._schedule = Schedule(sizes, wanted, peers.ranking.speed, rng)
        self._total = sum(sizes)
        self._left = sum(piece.size for piece in missing)
        self._neighbours: dict[str, Peer] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._requests: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._changes = Condition()
        self._started = self._last_progress = loop_time()
        self._choice = Neighbours(peers, self._schedule, self._last_progress)
        self._cause = "no peer has offered them"
        # The neighbours that have said that they no longer keep this version.
        self._past: set[str] = set()

    async def run(self, progress: Progress) -> None:
        schedule = self._schedule
        async with task_group() as group:
            while self._left:
                now = loop_time()
                if not self._requests and self._is_hopeless(now):
                    count = schedule.missing.bit_count()
                    step = self._manifest.body.step
                    raise Unavailable(f"{count} pieces of step {step} are missing: {self._cause}")
                self._find_neighbours(group, now)
                while choice := schedule.next(now):
                    key, number = choice
                    fetching = self._fetch(self._neighbours[key], number)
                    self._requests[choice] = group.create_task(fetching)
                progress(self._total - self._left, self._total)
                await self._changes.next(_TICK_SECONDS)
            for watcher in self._watchers.values():
                watcher.cancel()
        progress(self._total, self._total)

    def _is_hopeless(self, now: float) -> bool:
        """A newcomer's head is often a little old, and names a snapshot that has just moved on."""
        waited = now - self._last_progress
        past = self._past & self._neighbours.keys()
        # A peer that never knew the version cannot say so. A small download is cheap to begin anew,
        # and its run may be so fast that the next snapshot too would pass while it waited.
        is_short = self._total <= _LARGE and waited > _PAST_SECONDS
        is_offered = any(map(self._schedule.is_useful, self._neighbours))
        if past and not is_offered and (is_short or past == self._neighbours.keys()):
            self._cause = "its peers no longer keep them"
            return True
        return waited > PATIENCE_SECONDS

    def _find_neighbours(self, group: asyncio.TaskGroup, now: float) -> None:
        for key in self._choice.to_drop(self._neighbours, now):
            self._part_with(key)
        for peer in self._choice.to_add(self._neighbours):
            self._neighbours[peer.key] = peer
            self._watchers[peer.key] = group.create_task(self._watch(peer))
        is_long = self._left > _LARGE or now - self._started > _LONG_SECONDS
        if is_long and len(self._neighbours) < MAX_NEIGHBOURS:
            self._peers.seek_more()

    def _part_with(self, key: str) -> None:
        self._schedule.forget(key)
        if self._neighbours.pop(key, None):
            self._watchers.pop(key).cancel()

    async def _watch(self, peer: Peer) -> None:
        """Long-poll for what the peer has, until it has everything."""
        count = 0
        bitmap_size = (len(self._pieces) + 7) // 8
        try:
            if self._left > _LARGE and peer.quality.bandwidth is None:
                started = loop_time()
                probe = await self._client.ask(peer, "probe", PROBE_SIZE)
                seconds = loop_time() - started
                self._peers.ranking.transferred(peer.quality, len(probe or b""), seconds)
            while count < len(self._pieces):
                started = loop_time()
                path = f"{self._path}?count={count}"
                if answer := await self._client.ask(peer, path, bitmap_size, wait=POLL_SECONDS):
                    has = int.from_bytes(answer, "little")
                    count = has.bit_count()
                    self._schedule.offer(peer.key, has)
                    self._past.discard(peer.key)
                    if self._schedule.may_ask_now(peer.key):
                        self._changes.notify()
                else:
                    self._past.add(peer.key)
                    await asyncio.sleep(_PAST_SECONDS)
                # While it has enough to keep us busy, news of more can wait.
                pause = 0.5 if self._schedule.is_useful(peer.key) and self._left > _LARGE else 0.05
                await asyncio.sleep(started + pause - loop_time())
        except Unavailable as error:
            self._cause = str(error)
            self._part_with(peer.key)

    async def _fetch(self, peer: Peer, number: int) -> None:
        piece = self._pieces[number]
        started = loop_time()
        packed = isinstance(piece, Shard) and (peer.quality.bandwidth or 0) < _PACK_BELOW_RATE
        try:
            options = {"packed": packed, "serves": self._peers.serves_behind_nat()}
            query = "&".join(f"{name}=1" for name, is_wished in options.items() if is_wished)
            path = f"{self._path}/{number}?{query}".rstrip("?")
            answer = await self._client.ask(peer, path, piece.size)
            if answer is None:
                self._peers.failed(peer)
                raise Unavailable(f"peer {short(peer.key)} lacks a piece that it offered")
            seconds = loop_time() - started
            try:
                data = await asyncio.to_thread(_check, answer, piece)
            except Refused as refusal:
                raise self._client.drop(peer, refusal) from refusal
            self._peers.ranking.transferred(peer.quality, len(answer), seconds)
            await self._keep(peer, number, data)
        except Busy:
            self._schedule.deferred(peer.key, number, loop_time())
            self._cause = "the peers that have them are busy"
        except Unavailable as error:
            self._cause = str(error)
            self._schedule.failed(peer.key, number)
            self._part_with(peer.key)
        finally:
            self._requests.pop((peer.key, number), None)
            self._changes.notify()

    async def _keep(self, peer: Peer, number: int, data: Bytes) -> None:
        store, piece = self._store, self._pieces[number]
        for key in self._schedule.received(number):
            if key != peer.key:
                self._requests.pop((key, number)).cancel()  # It lost the race for a last piece.
        if isinstance(piece, Shard):
            await asyncio.to_thread(
                store.write, self._manifest.digest, piece.digest, data, lasting=True
            )
        else:
            await asyncio.to_thread(store.put, data, piece)
        self._left -= piece.size
        self._last_progress = loop_time()
        store.arrivals.notify()


#: `Download`, once it has been given its store, peers and client.
NewDownload = Callable[[Signed[Manifest], Part, Sequence[Blob]], Download]


def _check(answer: bytes, piece: Blob) -> Bytes:
    """An answer that is shorter than the shard is the shard packed."""
    data: Bytes = answer
    if isinstance(piece, Shard) and len(answer) < piece.size:
        try:
            data = unpack(answer, piece.size, piece.dtype)
        except Refused as refusal:
            if refusal.reason == "oversized":
                raise
            raise Refused("wrong-shard", refusal.detail) from refusal
    if digest_of(data) != piece.digest:
        raise Refused("wrong-shard", f"what it sent is not {short(piece.digest)}")
    return data
