"""A node's presence in the DHT during a run: what it announces there, and what it looks up.

Of a private run the DHT holds only the records of its owner and relays, and the news of its end.
Its members learn of each other from members, so that no RPC or piece ever goes to a stranger.
"""

import asyncio
import random
import time
from collections.abc import Callable

from node.dht import entries
from node.dht.client import Dht, now_and_then
from node.dht.runs import record_of
from node.net.heads import Heads
from node.net.peers import Peers
from node.protocol.envelope import Signed
from node.protocol.peer import MAX_OWN_RELAYS, NodeRecord
from node.protocol.run import Run

_DISCOVER_SECONDS = 30.0
_REANNOUNCE_SECONDS = 120.0
_ENOUGH_PEERS = 6

#: Whether the owner of a private run takes this key as a relay.
Admits = Callable[[Signed[NodeRecord]], bool]


class Presence:
    """The loops that announce a node, its run and its head, and that find its peers."""

    def __init__(
        self, dht: Dht, run: Signed[Run], own_key: str, heads: Heads, peers: Peers
    ) -> None:
        self._dht = dht
        self._run = run
        self._own_key = own_key
        self._heads = heads
        self._peers = peers
        self._head_key = entries.head_key(run.digest, run.signer)

    async def announce_head(self) -> None:
        if self._heads.signed and self._heads.is_public:
            await self._dht.put(self._head_key, self._heads.signed.raw)

    async def announce(self, record: Signed[NodeRecord] | None) -> None:
        dht, run = self._dht, self._run
        is_public = self._heads.is_public
        roles = record.body.roles if record else ()
        # The list of runs has only 20 places, so workers leave them to those who stay.
        stays = "trainer" in roles or "relay" in roles
        while True:
            if is_public:
                await dht.put(entries.run_key(run.digest), run.raw)
            if record and (is_public or stays):
                await dht.put(entries.node_key(record.signer), record.raw)
                if "relay" in roles:
                    await dht.provide(entries.relay_topic(run.digest))
                elif is_public and not record.body.behind_nat:
                    await dht.provide(entries.run_topic(run.digest))
                if is_public and stays and (record.body.hosts or record.body.rendezvous):
                    await dht.provide(entries.RUNS_TOPIC)
            await asyncio.sleep(_REANNOUNCE_SECONDS)

    async def announce_heads(self) -> None:
        while True:
            await self._heads.first()
            sequence = self._heads.sequence
            await self.announce_head()
            await asyncio.sleep(_DISCOVER_SECONDS)
            await self._heads.after(sequence, _REANNOUNCE_SECONDS)

    async def discover(self, admits: Admits = lambda _: False) -> None:
        """The DHT is the fallback for peers and heads, so a slow one never delays a step."""
        peers = self._peers
        is_owner = self._own_key == self._run.signer
        is_public = self._heads.is_public

        async def look_up(keys: list[str], most: int = _ENOUGH_PEERS, vet: bool = False) -> None:
            wanted = [key for key in keys if key != self._own_key and key not in peers]
            for key in random.sample(wanted, min(len(wanted), most)):
                if key in peers:
                    continue  # Another peer has told of it meanwhile.
                record = await record_of(self._dht, key, thorough)
                if record and (not vet or admits(record)):
                    peers.add(record)

        def is_lost() -> bool:
            upstream = peers.ready() if is_owner else peers.towards_owner()
            return all(peer.quality.failures for peer in upstream)

        pause = 1.0
        for thorough in now_and_then():
            if not is_owner and all(peer.quality.failures for peer in peers.owner()):
                record = await record_of(self._dht, self._run.signer, thorough)
                if record:
                    peers.add(record)
            named = self._heads.named_relays()
            await look_up(list(named), MAX_OWN_RELAYS)
            if is_public or is_owner:
                topic = entries.relay_topic(self._run.digest)
                await look_up(await self._dht.providers(topic, thorough), vet=not is_public)
            else:
                await look_up(list(peers.owners_relays()), MAX_OWN_RELAYS)
            wants_peers = len(peers.ready()) < _ENOUGH_PEERS
            if is_public and wants_peers and (peers.own_reach != "none" or not is_owner):
                topic = entries.run_topic(self._run.digest)
                await look_up(await self._dht.providers(topic, thorough))
            if head := await self._dht.get(self._head_key, thorough):
                self._heads.offer(head)
            pause = min(1.25 * pause, _DISCOVER_SECONDS) if is_lost() else 1.0
            await asyncio.sleep(pause)
            deadline = time.monotonic() + _DISCOVER_SECONDS
            while not is_lost() and time.monotonic() < deadline:
                if self._heads.named_relays() != named:
                    break
                await asyncio.sleep(1.0)
