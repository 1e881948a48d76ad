"""A daemon's two planes, libp2p for discovery and HTTPS for the rest, and how it enters a run."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from node import __version__
from node.dht import entries
from node.dht.client import Dht, now_and_then, open_dht
from node.net.client import Client, open_client
from node.net.peer_exchange import exchange_peers, follow_head
from node.net.server import Server, open_server
from node.net.uploads import Uploads
from node.protocol.envelope import Signed
from node.protocol.peer import NodeRecord, Role
from node.protocol.run import Run
from node.runtime.addresses import Endpoint, Scope, is_public
from node.runtime.concurrency import background
from node.runtime.hardware import detect_hardware
from node.runtime.home import Home
from node.runtime.monitor import Monitor, open_monitor
from node.settings import Joining
from node.transfer.blobs import Swarm
from node.transfer.store import Store

_DISCOVER_SECONDS = 30.0
_REANNOUNCE_SECONDS = 120.0
_FAREWELL_SECONDS, _LONGEST_FAREWELL_SECONDS = 1.5, 600.0
_ENOUGH_PEERS = 6

log = logging.getLogger(__name__)


@dataclass
class Network:
    """`hosts` are where peers can reach this node; none if they cannot, or before `join`."""

    joining: Joining
    dht: Dht
    server: Server
    client: Client
    monitor: Monitor
    hosts: tuple[str, ...] = ()

    async def join(self, waiting: Callable[[str], None]) -> None:
        """Enter the DHT, and find out whether to serve."""
        joining, dht = self.joining, self.dht
        await dht.join_patiently(joining.bootstraps, waiting, self.home.peers)
        self.hosts, why = await self._reach()
        if self.hosts:
            port = joining.announce.port if joining.announce else dht.port
            await dht.serve([Endpoint(host, port) for host in self.hosts])
            await dht.explore()
            log.info("serving peers, who will see the address %s (%s)", self.hosts[0], why)
        else:
            log.info("outbound only, and not advertised: %s", why)
        self.home.remember_peers(dht.known)

    async def _reach(self) -> tuple[tuple[str, ...], str]:
        joining = self.joining
        if joining.outbound_only:
            return (), "as asked"
        if joining.announce:
            return (joining.announce.host,), "as asked"
        own = joining.endpoint.hosts()
        if (answer := await self.dht.dial_back(self.server.port, self.server.certificate)) is None:
            return own, "no peer could test it"
        reached, seen = answer
        if not reached:
            ports = f"{self.dht.port}, {self.server.port}"
            return (), f"a peer could not dial back to {seen}, ports {ports}"
        # Strangers have no use for the addresses of a home network.
        hosts = (seen, *filter(is_public, own)) if is_public(seen) else (*own, seen)
        return tuple(dict.fromkeys(hosts))[:8], "a peer has dialled back"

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
        await self.server.uploads.until_quiet(_FAREWELL_SECONDS, _LONGEST_FAREWELL_SECONDS)
        self.server.swarm = None

    @asynccontextmanager
    async def serve(self, swarm: Swarm, roles: tuple[Role, ...]) -> AsyncIterator[None]:
        """Serve the run, announce that, and stay in touch with its peers and its head."""
        record = self.home.key.sign(self._record(swarm, roles)) if self.hosts else None
        self.server.swarm = swarm
        work = [self._discover(swarm), exchange_peers(swarm, record)]
        # A node with no role is only passing through, and would clog the DHT's lists.
        if swarm.is_owner or (record and roles):
            work.append(self._announce(swarm, record))
        if swarm.is_owner:
            work.append(self._announce_heads(swarm))
        else:
            upstream = swarm.peers.owner if "relay" in roles else swarm.peers.towards_owner
            work += [follow_head(swarm, upstream), follow_head(swarm, swarm.peers.ready)]
        async with background(*work):
            yield

    async def announce_head(self, swarm: Swarm) -> None:
        if swarm.signed_head:
            await self.dht.put(entries.head_key(swarm.id, swarm.owner), swarm.signed_head.raw)

    def _record(self, swarm: Swarm, roles: tuple[Role, ...]) -> NodeRecord:
        return NodeRecord(
            sequence=self.home.next_sequence(),
            hosts=self.hosts,
            port=self.server.port,
            certificate=self.server.certificate,
            roles=roles,
            runs=(swarm.id,),
            hardware=detect_hardware(),
            version=__version__,
        )

    async def _announce(self, swarm: Swarm, record: Signed[NodeRecord] | None) -> None:
        while True:
            await self.dht.put(entries.run_key(swarm.id), swarm.run.raw)
            if record:
                await self.dht.put(entries.node_key(record.signer), record.raw)
                if "relay" in record.body.roles:
                    await self.dht.provide(entries.relay_topic(swarm.id))
                else:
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

    async def _discover(self, swarm: Swarm) -> None:
        """The DHT is the fallback for peers and heads, so a slow one never delays a step."""
        peers = swarm.peers

        async def look_up(keys: list[str]) -> None:
            wanted = [key for key in keys if key != self.home.key.public and key not in peers]
            for key in random.sample(wanted, min(len(wanted), _ENOUGH_PEERS)):
                if key in peers:
                    continue  # Another peer has told of it meanwhile.
                if raw := await self.dht.get(entries.node_key(key), thorough):
                    swarm.offer_peer(raw)

        def is_lost() -> bool:
            upstream = peers.ready() if swarm.is_owner else peers.towards_owner()
            return all(peer.failures for peer in upstream)

        pause = 1.0
        for thorough in now_and_then():
            await look_up([swarm.owner])
            await look_up(await self.dht.providers(entries.relay_topic(swarm.id), thorough))
            if len(peers.ready()) < _ENOUGH_PEERS and (self.hosts or not swarm.is_owner):
                await look_up(await self.dht.providers(entries.run_topic(swarm.id), thorough))
            if head := await self.dht.get(entries.head_key(swarm.id, swarm.owner), thorough):
                swarm.offer_head(head)
            pause = min(1.25 * pause, _DISCOVER_SECONDS) if is_lost() else 1.0
            await asyncio.sleep(pause)
            deadline = time.monotonic() + _DISCOVER_SECONDS
            while not is_lost() and time.monotonic() < deadline:
                await asyncio.sleep(1.0)


@asynccontextmanager
async def open_network(joining: Joining) -> AsyncIterator[Network]:
    home, endpoint, uploads = joining.home, joining.endpoint, Uploads(joining.max_upload)
    https, scope = Endpoint(endpoint.host, joining.https_port), Scope()
    async with (
        open_server(https, home.path, uploads, joining.blocklist) as server,
        open_monitor(joining.monitor) as monitor,
        open_dht(home.key, endpoint, scope) as dht,
        open_client(home.key, uploads, scope) as client,
        background(dht.stay_joined(joining.bootstraps, home.remember_peers)),
    ):
        monitor.sources.append(
            lambda: dht.figures | {"sent_bytes": uploads.sent, "received_bytes": client.received}
        )
        yield Network(joining, dht, server, client, monitor)
