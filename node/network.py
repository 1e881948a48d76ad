"""A daemon's two planes, libp2p for discovery and HTTPS for the rest, and how it enters a run."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from node import __version__
from node.dht.client import Dht, open_dht
from node.dht.presence import Presence
from node.net.call_queue import Answer, CallQueue
from node.net.client import Client, open_client
from node.net.server import Server, open_server
from node.net.uploads import Uploads
from node.protocol.envelope import Signed
from node.protocol.peer import NodeRecord, Roles
from node.protocol.run import Run
from node.runtime.addresses import Endpoint, Scope, is_public
from node.runtime.concurrency import background
from node.runtime.hardware import detect_hardware
from node.runtime.home import Home
from node.runtime.monitor import Monitor, open_monitor
from node.runtime.status import Status, Waiting
from node.settings import Settings
from node.swarm import Swarm
from node.transfer.store import Store

_FAREWELL_SECONDS, _LONGEST_FAREWELL_SECONDS = 1.5, 600.0

log = logging.getLogger(__name__)


@dataclass
class Network:
    """`hosts` are where peers can reach this node; none if they cannot, or before `join`."""

    settings: Settings
    dht: Dht
    server: Server
    client: Client
    uploads: Uploads
    scope: Scope
    monitor: Monitor
    hosts: tuple[str, ...] = ()

    async def join(self, waiting: Waiting) -> None:
        """Enter the DHT, and find out whether to serve."""
        settings, dht = self.settings, self.dht
        await dht.join_patiently(settings.bootstraps, waiting, self.home.peers)
        self.hosts, why = await self._reach()
        if self.hosts:
            port = settings.announce.port if settings.announce else dht.port
            await dht.serve([Endpoint(host, port) for host in self.hosts])
            await dht.explore()
            log.info("serving peers, who will see the address %s (%s)", self.hosts[0], why)
        else:
            log.info("outbound only, and not advertised: %s", why)
        self.home.remember_peers(dht.known)

    async def _reach(self) -> tuple[tuple[str, ...], str]:
        settings = self.settings
        if settings.outbound_only:
            return (), "as asked"
        if settings.announce:
            return (settings.announce.host,), "as asked"
        own = settings.endpoint.hosts()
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
        return self.settings.home

    async def open_swarm(self, run: Signed[Run]) -> Swarm:
        root = self.home.path / "runs" / run.digest
        store = await asyncio.to_thread(Store, root, self.settings.max_disk)
        return Swarm(
            run, self.home.key.public, self.client, self.uploads, store, self.settings.blocklist
        )

    async def linger(self) -> None:
        """After a run's end: stay while peers are still learning of it, or downloading."""
        await asyncio.sleep(_FAREWELL_SECONDS)
        await self.uploads.until_quiet(_FAREWELL_SECONDS, _LONGEST_FAREWELL_SECONDS)

    @asynccontextmanager
    async def serve(
        self,
        swarm: Swarm,
        roles: Roles,
        answer: Answer | None = None,
        call_queue: CallQueue | None = None,
    ) -> AsyncIterator[None]:
        """Serve the run, announce that, and stay in touch with its peers and its head."""
        record = self.home.key.sign(self._record(swarm, roles)) if self.hosts else None
        presence, exchange, peers = self.presence(swarm), swarm.exchange, swarm.peers
        work = [presence.discover(bool(self.hosts)), exchange.swap_records(record)]
        # A node with no role is only passing through, and would clog the DHT's lists.
        if swarm.is_owner or (record and roles):
            work.append(presence.announce(record))
        if swarm.is_owner:
            work.append(presence.announce_heads())
        else:
            upstream = peers.owner if "relay" in roles else peers.towards_owner
            work += [exchange.follow_head(upstream), exchange.overhear_head()]
        with self.server.serving(swarm.site(self.scope, answer, call_queue)):
            async with background(*work):
                yield

    def presence(self, swarm: Swarm) -> Presence:
        return Presence(self.dht, swarm.run, self.home.key.public, swarm.heads, swarm.peers)

    def _record(self, swarm: Swarm, roles: Roles) -> NodeRecord:
        return NodeRecord(
            sequence=self.home.next_sequence(),
            hosts=self.hosts,
            port=self.server.port,
            certificate=self.server.certificate,
            roles=roles,
            runs=(swarm.run.digest,),
            hardware=detect_hardware(),
            version=__version__,
        )


@asynccontextmanager
async def open_network(settings: Settings, status: Status | None = None) -> AsyncIterator[Network]:
    """The monitor reports on `status` too, if there is one."""
    home, endpoint, uploads = settings.home, settings.endpoint, Uploads(settings.max_upload)
    https, scope = Endpoint(endpoint.host, settings.https_port), Scope()

    def gauges() -> dict[str, float]:
        traffic = {"sent_bytes": uploads.sent, "received_bytes": client.received}
        return dht.figures | traffic | (status.figures() if status else {})

    async with (
        open_server(https, home.path, uploads, settings.blocklist) as server,
        open_dht(home.key, endpoint, scope) as dht,
        open_client(home.key, uploads, scope) as client,
        open_monitor(
            settings.monitor, [gauges], lambda: status.trouble() if status else None
        ) as monitor,
        background(dht.stay_joined(settings.bootstraps, home.remember_peers)),
    ):
        yield Network(settings, dht, server, client, uploads, scope, monitor)
