"""How a node hears of new heads and new peers over HTTPS, without waiting for the DHT."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from node.errors import Refused, Unavailable
from node.net.call_queue import POLL_SECONDS
from node.net.peers import Peer
from node.protocol.envelope import Signed
from node.protocol.fields import KiB, decode
from node.protocol.peer import NodeRecord
from node.protocol.run import Head
from node.transfer.blobs import Swarm

MAX_RECORDS_EXCHANGED = 32
_EXCHANGE_SECONDS = 30.0

log = logging.getLogger(__name__)


async def follow_head(swarm: Swarm, candidates: Callable[[], list[Peer]]) -> None:
    """Long-poll the first candidate, choosing again after every answer."""
    while True:
        while not (peers := candidates()):
            await swarm.changes.until(candidates, 1.0)
        asked = swarm.sequence
        await _ask_head(swarm, peers[0], f"head?after={asked}", POLL_SECONDS)
        await swarm.head_after(asked, 0.5)  # A peer that never holds us must not spin us.


async def canvass(swarm: Swarm) -> None:
    """Ask several peers for their head at once, since any one of them may be behind."""
    peers = swarm.peers.towards_owner()[-4:] + swarm.peers.ready()[:4]
    with suppress(TimeoutError):
        async with asyncio.timeout(3.0):
            await asyncio.gather(*(_ask_head(swarm, peer, "head", 0) for peer in peers))


async def exchange_peers(swarm: Swarm, own: Signed[NodeRecord] | None) -> None:
    """Swap node records with the owner, relays and a few others, now and again."""
    peers, changes, met = swarm.peers, swarm.changes, set[str]()

    def strangers() -> list[Peer]:
        return [peer for peer in peers.towards_owner()[-4:] if peer.key not in met]

    await changes.until(lambda: len(peers))
    pause = 0.25
    while True:
        chosen = {p.key: p for p in strangers() + peers.towards_owner()[:1] + peers.ready()[:3]}
        met = {key for key in met if key in peers} | set(chosen)
        known, swarm.wants_peers = len(peers), False
        await asyncio.gather(*(_exchange(swarm, peer, own) for peer in chosen.values()))
        pause = 0.5 if len(peers) > known else min(2 * pause, _EXCHANGE_SECONDS)
        await changes.until(strangers, pause)
        await changes.until(lambda: swarm.wants_peers or strangers(), _EXCHANGE_SECONDS)


async def _ask_head(swarm: Swarm, peer: Peer, path: str, wait: float) -> None:
    with _asking(swarm, peer, "head"):
        if raw := await swarm.ask(peer, path, Head.LIMIT, wait=wait):
            swarm.offer_head(raw)


async def _exchange(swarm: Swarm, peer: Peer, own: Signed[NodeRecord] | None) -> None:
    limit = MAX_RECORDS_EXCHANGED * NodeRecord.LIMIT + KiB
    with _asking(swarm, peer, "peers"):
        if answer := await swarm.ask(peer, "peers", limit, own.raw if own else b""):
            for raw in decode(answer, list[bytes])[:MAX_RECORDS_EXCHANGED]:
                swarm.offer_peer(raw)


@contextmanager
def _asking(swarm: Swarm, peer: Peer, what: str) -> Iterator[None]:
    """A bad record gets the peer dropped. No answer is no matter, as another may have the news."""
    try:
        yield
    except Refused as refusal:
        swarm.drop(peer, refusal)
    except Unavailable as error:
        log.debug("no %s: %s", what, error)
