"""A daemon's two planes, libp2p for discovery and HTTPS for the rest, and how it enters a run."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from node import __version__
from node.concurrency import background
from node.dht import entries
from node.dht.addresses import Endpoint
from node.dht.client import Dht, open_dht
from node.hardware import detect_hardware
from node.home import Home
from node.joining import Joining
from node.protocol.envelope import Signed
from node.protocol.peer import NodeRecord, Role
from node.protocol.run import Run
from node.transfer.client import Client, open_client
from node.transfer.server import Server, open_server
from node.transfer.store import Store
from node.transfer.swarm import Swarm
from node.transfer.uploads import Uploads

_DISCOVER_SECONDS = 30.0
_REANNOUNCE_SECONDS = 120.0
_FAREWELL_SECONDS, _LONGEST_FAREWELL_SECONDS = 1.5, 600.0


@dataclass(frozen=True)
class Network:
    joining: Joining
    dht: Dht
    server: Server
    client: Client

    @property
    def home(self) -> Home:
        return self.joining.home

    async def open_swarm(self, run: Signed[Run]) -> Swarm:
        root = self.home.path / "runs" / run.digest
        store = await asyncio.to_thread(Store, root, self.joining.max_disk)
        return Swarm(run, self.home.key.public, self.client, store, self.joining.blocklist)

    async def linger(self) -> None:
        """After a run's end: stay while peers are still learning of it, or downloading."""
        await asyncio.sleep(_FAREWELL_SECONDS)
        if not ((task := asyncio.current_task()) and task.cancelling()):  # Ctrl-C means now.
            await self.server.uploads.until_quiet(_FAREWELL_SECONDS, _LONGEST_FAREWELL_SECONDS)
        self.server.swarm = None

    @asynccontextmanager
    async def serve(self, swarm: Swarm, roles: tuple[Role, ...]) -> AsyncIterator[None]:
        """Serve the run, announce that, and stay in touch with its peers and its head."""
        record = self.home.key.sign(
            NodeRecord(
                sequence=self.home.next_sequence(),
                hosts=self.joining.endpoint.hosts(),
                port=self.server.port,
                certificate=self.server.certificate,
                roles=roles,
                runs=(swarm.id,),
                hardware=detect_hardware(),
                version=__version__,
            )
        )
        self.server.swarm = swarm
        work = [self._discover(swarm), swarm.exchange_peers(record)]
        if roles:  # A node with none is only passing through, and would clog the DHT's lists.
            work.append(self._announce(swarm, record))
        if swarm.is_owner:
            work.append(self._announce_heads(swarm))
        else:
            upstream = swarm.peers.owner if "relay" in roles else swarm.peers.towards_owner
            work += [swarm.follow_head(upstream), swarm.follow_head(swarm.peers.ready)]
        async with background(*work):
            yield

    async def _announce(self, swarm: Swarm, record: Signed[NodeRecord]) -> None:
        while True:
            await self.dht.put(entries.node_key(record.signer), record.raw)
            await self.dht.put(entries.run_key(swarm.id), swarm.run.raw)
            await self.dht.provide(entries.run_topic(swarm.id))
            # The list of runs has only 20 places, so workers leave them to those who stay.
            if {"trainer", "relay"} & set(record.body.roles):
                await self.dht.provide(entries.RUNS_TOPIC)
            await asyncio.sleep(_REANNOUNCE_SECONDS)

    async def _announce_heads(self, swarm: Swarm) -> None:
        while True:
            await swarm.head_after(-1)
            sequence = swarm.sequence
            await self.announce_head(swarm)
            await asyncio.sleep(_DISCOVER_SECONDS)
            await swarm.head_after(sequence, _REANNOUNCE_SECONDS)

    async def announce_head(self, swarm: Swarm) -> None:
        if swarm.signed_head:
            await self.dht.put(entries.head_key(swarm.id, swarm.owner), swarm.signed_head.raw)

    async def _discover(self, swarm: Swarm) -> None:
        """The DHT is the fallback for peers and heads, so a slow one never delays a step."""

        async def look_up(key: str) -> None:
            wanted = key != self.home.key.public and key not in swarm.peers
            if wanted and (record := await self.dht.get(entries.node_key(key))):
                swarm.offer_peer(record)

        def is_lost() -> bool:
            return not swarm.peers.any_answers() or not (
                swarm.is_owner or swarm.owner in swarm.peers
            )

        pause = 1.0
        while True:
            await look_up(swarm.owner)
            for key in await self.dht.providers(entries.run_topic(swarm.id)):
                await look_up(key)
            if head := await self.dht.get(entries.head_key(swarm.id, swarm.owner)):
                swarm.offer_head(head)
            pause = min(1.25 * pause, _DISCOVER_SECONDS) if is_lost() else 1.0
            await asyncio.sleep(pause)
            deadline = time.monotonic() + _DISCOVER_SECONDS
            while not is_lost() and time.monotonic() < deadline:
                await asyncio.sleep(1.0)


@asynccontextmanager
async def open_network(joining: Joining) -> AsyncIterator[Network]:
    home, endpoint, uploads = joining.home, joining.endpoint, Uploads(joining.max_upload)
    https = Endpoint(endpoint.host, joining.https_port)
    async with (
        open_server(https, home.path, uploads, joining.blocklist) as server,
        open_dht(home.key, endpoint) as dht,
        open_client(home.key, uploads) as client,
        background(dht.stay_joined(joining.bootstraps)),
    ):
        yield Network(joining, dht, server, client)
