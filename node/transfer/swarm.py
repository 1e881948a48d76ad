"""One run as one node sees it: the newest head, the peers, and the bytes that it holds."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from node.concurrency import Changes
from node.errors import Refused, Unavailable
from node.protocol.envelope import Signed, verify
from node.protocol.fields import KiB, decode, digest_of, short
from node.protocol.peer import NodeRecord
from node.protocol.run import Head, Run
from node.transfer.client import Client
from node.transfer.peers import Peer, Peers
from node.transfer.store import Store
from node.transfer.switchboard import POLL_SECONDS

MAX_RECORDS_EXCHANGED = 32
_EXCHANGE_SECONDS = 30.0

log = logging.getLogger(__name__)


class Swarm:
    def __init__(self, run: Signed[Run], own_key: str, client: Client, store: Store) -> None:
        self.run = run
        self.id = run.digest
        self.owner = run.signer
        self.store = store
        self.peers = Peers(own_key, self.id, self.owner)
        self.signed_head: Signed[Head] | None = None
        #: Notified of a new head or peer.
        self.changes = Changes()
        self._client = client

    @property
    def head(self) -> Head:
        if self.signed_head is None:
            raise Unavailable("no peer has given the run's head yet")
        return self.signed_head.body

    @property
    def sequence(self) -> int:
        return self.signed_head.body.sequence if self.signed_head else -1

    def offer_head(self, raw: bytes) -> bool:
        """Take the head if it is the owner's and newer. Returns whether it was newer."""
        head = verify(raw, Head, self.id, self.owner)
        if head.body.sequence <= self.sequence:
            return False
        self.signed_head = head
        self.changes.notify()
        return True

    def offer_peer(self, raw: bytes) -> None:
        if self.peers.add(verify(raw, NodeRecord)):
            self.changes.notify()

    async def head_after(self, sequence: int, seconds: float | None = None) -> bool:
        return await self.changes.until(lambda: self.sequence > sequence, seconds)

    async def ask(
        self, peer: Peer, path: str, limit: int, body: bytes | None = None, wait: float = 0
    ) -> bytes | None:
        """`Client.request` under this run, keeping note of how the peer behaves."""
        try:
            answer = await self._client.request(peer, f"runs/{self.id}/{path}", limit, body, wait)
        except Unavailable:
            self.peers.failed(peer)
            raise
        except Refused as refusal:
            raise self.drop(peer, refusal) from refusal
        self.peers.succeeded(peer)
        return answer

    def drop(self, peer: Peer, refusal: Refused) -> Unavailable:
        log.warning("dropped peer %s: %s", short(peer.key), refusal)
        self.peers.drop(peer)
        return Unavailable(f"peer {short(peer.key)}: {refusal}")

    async def download(self, digest: str, limit: int) -> bytes:
        """The bytes with this digest, from whichever peer has them."""
        cause = "no peer has it"
        for peer in self.peers.ready():
            try:
                data = await self.ask(peer, f"blobs/{digest}", limit)
            except Unavailable as error:
                cause = str(error)
                continue
            if data is not None:
                if await asyncio.to_thread(digest_of, data) == digest:
                    return data
                wrong = Refused("wrong-shard", f"what it sent is not {short(digest)}")
                cause = str(self.drop(peer, wrong))
        raise Unavailable(f"cannot get {short(digest)}: {cause}")

    async def blob(self, digest: str, limit: int) -> bytes:
        """From the store, or downloaded into it and served from then on."""
        data = await asyncio.to_thread(self.store.get, digest)
        if data is None:
            data = await self.download(digest, limit)
            await asyncio.to_thread(self.store.put, data)
        return data

    async def follow_head(self, candidates: Callable[[], list[Peer]]) -> None:
        """Long-poll the first candidate, choosing again after every answer."""
        while True:
            while not (peers := candidates()):
                await self.changes.until(candidates, 1.0)
            peer, asked = peers[0], self.sequence
            with suppress(Unavailable):
                raw = await self.ask(peer, f"head?after={asked}", Head.LIMIT, wait=POLL_SECONDS)
                try:
                    if raw:
                        self.offer_head(raw)
                except Refused as refusal:
                    self.drop(peer, refusal)
            if self.sequence == asked:
                await self.head_after(asked, 0.5)  # A peer that never holds us must not spin us.

    async def exchange_peers(self, own: Signed[NodeRecord] | None) -> None:
        """Swap node records with the owner, relays and a few others, now and again."""
        met: set[str] = set()

        def strangers() -> list[Peer]:
            return [peer for peer in self.peers.towards_owner()[-4:] if peer.key not in met]

        await self.changes.until(lambda: len(self.peers))
        while True:
            chosen = {peer.key: peer for peer in strangers() + self.peers.ready()[:3]}
            met = {key for key in met if key in self.peers} | set(chosen)
            await asyncio.gather(*(self._exchange(peer, own) for peer in chosen.values()))
            await asyncio.sleep(1.0)
            await self.changes.until(strangers, _EXCHANGE_SECONDS)

    async def _exchange(self, peer: Peer, own: Signed[NodeRecord] | None) -> None:
        limit = MAX_RECORDS_EXCHANGED * NodeRecord.LIMIT + KiB
        with suppress(Unavailable):
            answer = await self.ask(peer, "peers", limit, own.raw if own else b"")
            try:
                for raw in decode(answer, list[bytes])[:MAX_RECORDS_EXCHANGED] if answer else []:
                    self.offer_peer(raw)
            except Refused as refusal:
                self.drop(peer, refusal)
