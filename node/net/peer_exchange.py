"""How a node hears of new heads and new peers over HTTPS, without waiting for the DHT."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from node.errors import Refused, Unavailable
from node.net.client import PeerClient
from node.net.head_follower import Candidates, follow_head
from node.net.heads import Heads
from node.net.peers import Peer, Peers
from node.net.rpc_queue import POLL_SECONDS
from node.protocol.envelope import Signed
from node.protocol.fields import KiB, decode
from node.protocol.peer import NodeRecord
from node.protocol.run import Head
from node.runtime.concurrency import background, loop_time

MAX_RECORDS_EXCHANGED = 32
_EXCHANGE_SECONDS = 30.0
# How far behind this node a peer may be before its poll is given up.
_BEHIND_SECONDS = 1.0

log = logging.getLogger(__name__)


class PeerExchange:
    """The asking side of the routes for heads and for node records."""

    def __init__(self, heads: Heads, peers: Peers, client: PeerClient) -> None:
        self._heads = heads
        self._peers = peers
        self._client = client

    async def follow_head(self, candidates: Candidates) -> None:
        """Long-poll the candidates that have been quickest with new heads."""
        await follow_head(self._heads, self._peers, candidates, self._poll_head)

    async def overhear_head(self) -> None:
        """Long-poll any peer, another each time, which shows up a relay that is behind."""

        async def give_up(asked: int, timeout: asyncio.Timeout) -> None:
            await self._heads.after(asked)
            timeout.reschedule(loop_time() + _BEHIND_SECONDS)

        while True:
            while not (peers := self._peers.ready()):
                await self._peers.changes.until(self._peers.ready, 1.0)
            asked = self._heads.sequence
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout, background(give_up(asked, timeout)):
                    await self._poll_head(peers[0], asked)
            await self._heads.after(asked, 0.5)  # A peer that never holds us must not spin us.

    async def canvass(self) -> None:
        """Ask several peers for their head at once, since any one of them may be behind."""
        peers = self._peers.towards_owner()[-4:] + self._peers.ready()[:4]
        with suppress(TimeoutError):
            async with asyncio.timeout(3.0):
                await asyncio.gather(*(self._ask_head(peer, "head", 0) for peer in peers))

    async def swap_records(self, own: Signed[NodeRecord] | None) -> None:
        """Swap node records with the owner, relays and a few others, now and again."""
        peers, changes = self._peers, self._peers.changes
        swapped: set[str] = set()

        def new_routes() -> list[Peer]:
            return [peer for peer in peers.towards_owner()[-4:] if peer.key not in swapped]

        await changes.until(lambda: len(peers))
        pause = 0.25
        while True:
            wanted = new_routes() + peers.towards_owner()[:1] + peers.ready()[:3]
            chosen = {peer.key: peer for peer in wanted}
            swapped = {key for key in swapped if key in peers} | set(chosen)
            known = len(peers)
            peers.wants_more = False
            await asyncio.gather(*(self.swap_with(peer, own) for peer in chosen.values()))
            pause = 0.5 if len(peers) > known else min(2 * pause, _EXCHANGE_SECONDS)
            await changes.until(new_routes, pause)
            await changes.until(lambda: peers.wants_more or new_routes(), _EXCHANGE_SECONDS)

    async def swap_with(self, peer: Peer, own: Signed[NodeRecord] | None) -> None:
        limit = MAX_RECORDS_EXCHANGED * NodeRecord.LIMIT + KiB
        shown = own.raw if own else b""
        with self._asking(peer, "peers"):
            if answer := await self._client.ask(peer, "peers", limit, shown):
                for raw in decode(answer, list[bytes])[:MAX_RECORDS_EXCHANGED]:
                    self._peers.offer(raw)

    async def _poll_head(self, peer: Peer, after: int) -> bool:
        return await self._ask_head(peer, f"head?after={after}", POLL_SECONDS) > after

    async def _ask_head(self, peer: Peer, path: str, wait: float) -> int:
        """The sequence number of the head that the peer gave, or -1."""
        with self._asking(peer, "head"):
            if raw := await self._client.ask(peer, path, Head.LIMIT, wait=wait):
                head = self._heads.open(raw)
                self._heads.take(head)
                return head.body.sequence
        return -1

    @contextmanager
    def _asking(self, peer: Peer, what: str) -> Iterator[None]:
        """A bad record gets the peer dropped. No answer is no matter, as another may give one."""
        try:
            yield
        except Refused as refusal:
            self._client.drop(peer, refusal)
        except Unavailable as error:
            log.debug("no %s: %s", what, error)
