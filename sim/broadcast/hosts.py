"""One machine of the virtual swarm: the real `Download` and `PieceServer`, on a simulated line."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from node.errors import Busy, Refused, Unavailable
from node.net.blocklist import Blocklist
from node.net.heads import Heads
from node.net.peers import OwnReach, Peer, Peers
from node.net.progress import Moved, unheeded
from node.net.uploads import Uploads
from node.protocol.envelope import NO_RUN, Signed
from node.protocol.peer import Hardware, NodeRecord
from node.protocol.run import RunId
from node.protocol.version import PROTOCOL
from node.runtime.concurrency import loop_time
from node.transfer.catalog import Catalog
from node.transfer.download import Download
from node.transfer.serve import PieceServer
from sim.broadcast.links import Uplink
from sim.broadcast.store import HollowStore, HollowUpdate, LyingStore

ORIGIN = "origin"
# A node that keeps up with a run waits this long after a download has given up.
_RETRY_SECONDS = 2.0


@dataclass
class HostSpec:
    """What a host is like. Rates are in bytes a second. `latency` is its share of a round trip."""

    key: str
    up: float
    down: float
    latency: float
    reach: OwnReach = "dialled"
    lies: bool = False


class VirtualHost:
    """A host, which is also the `PeerClient` by which its download asks the other `hosts`.

    A long poll that is renewed takes at least `poll_seconds` to get there.
    """

    def __init__(
        self,
        spec: HostSpec,
        update: HollowUpdate,
        hosts: Mapping[str, "VirtualHost"],
        poll_seconds: float,
    ) -> None:
        self.spec = spec
        self.uplink = Uplink(spec.up)
        self.has_left = False
        behind_nat = spec.reach != "dialled"
        body = NodeRecord(
            0, (), 0, "", (), (NO_RUN,), Hardware(0, 0), "", PROTOCOL, behind_nat=behind_nat
        )
        self.record = Signed(b"", NO_RUN, spec.key, body)
        self._update = update
        self._hosts = hosts
        self._poll_seconds = poll_seconds
        self._downlink_free_at = 0.0
        self._peers = Peers(spec.key, NO_RUN, ORIGIN, Blocklist())
        self._peers.own_reach = spec.reach
        self._store = HollowStore(update, is_whole=spec.key == ORIGIN)
        self.server = PieceServer(
            Heads(RunId(NO_RUN, ORIGIN)),
            LyingStore(update) if spec.lies else self._store,
            Catalog([update.manifest]),
            self._peers,
            Uploads(rate=None),
            origin=spec.key == ORIGIN,
        )

    def learn_of(self, others: Iterable["VirtualHost"]) -> None:
        for host in others:
            self._peers.add(host.record)

    async def download(self, delay: float) -> float:
        """The time at which it has the whole update."""
        await asyncio.sleep(delay + self.spec.latency)
        update, store = self._update, self._store
        while True:
            missing = [piece for piece in update.pieces if not store.has(piece.digest)]
            with suppress(Unavailable):
                download = Download(store, self._peers, self, update.manifest, "delta", missing)
                await download.run(lambda *_: None)
                return loop_time()
            await asyncio.sleep(_RETRY_SECONDS)

    def leave(self) -> None:
        self.has_left = True
        self.uplink.cut()

    async def ask(
        self,
        peer: Peer,
        path: str,
        limit: int,
        body: bytes | None = None,
        wait: float = 0,
        on_moved: Moved = unheeded,
    ) -> bytes | None:
        try:
            answer = await self._get(self._hosts[peer.key], path, is_long_poll=wait > 0)
        except Busy:
            raise
        except Unavailable:
            self._peers.failed(peer)
            raise
        self._peers.succeeded(peer)
        return answer

    def drop(self, peer: Peer, refusal: Refused) -> Unavailable:
        self._peers.drop(peer)
        return Unavailable(str(refusal))

    async def _get(self, source: "VirtualHost", path: str, is_long_poll: bool) -> bytes | None:
        """A long poll's answer is a bitmap, which is too small to count on a line."""
        asked = loop_time()
        delay = self.spec.latency + source.spec.latency
        if is_long_poll and not path.endswith("?count=0"):
            delay = max(delay, self._poll_seconds)
        await asyncio.sleep(delay)
        async with source.server.look_up(path, self.spec.key, f"at {self.spec.key}") as answer:
            if source.has_left:
                raise Unavailable("it has left")
            if is_long_poll or answer is None:
                return answer
            await source.uplink.send(len(answer))
        self._downlink_free_at = max(self._downlink_free_at, asked) + len(answer) / self.spec.down
        if self._downlink_free_at > loop_time():
            await asyncio.sleep(self._downlink_free_at - loop_time())
        return answer
