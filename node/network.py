"""A daemon's two planes, libp2p for discovery and HTTPS for the rest, and how it enters a run."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from node import __version__
from node.dht.client import Dht, open_dht
from node.dht.presence import Admits, Presence
from node.nat.services import NatServices
from node.nat.traversal import NatTraversal, open_nat_traversal
from node.net.client import Client, open_client
from node.net.contact import Contact
from node.net.rpc_queue import AnswerRpc, RpcQueue
from node.net.server import Server, open_server
from node.net.uploads import Uploads
from node.protocol.envelope import Signed
from node.protocol.peer import Hardware, NodeRecord, Roles
from node.protocol.run import Run, RunId
from node.protocol.version import PROTOCOL
from node.runtime.addresses import Endpoint, Scope
from node.runtime.concurrency import background
from node.runtime.hardware import detect_hardware
from node.runtime.home import Home
from node.runtime.monitor import Document, Monitor, open_monitor
from node.runtime.status import Status, Waiting
from node.settings import Settings
from node.swarm import Swarm
from node.transfer.store import Store

_LINGER_SECONDS = 1.5
_LONGEST_LINGER_SECONDS = 600.0


class OwnersRelays(Protocol):
    """What an owner's record and its search for peers need to know of its relays."""

    def listed(self) -> tuple[str, ...]:
        """The keys through which a newcomer may ask to join."""

    @property
    def admits(self) -> Admits:
        """Whether a key that offers itself in the DHT may relay for a private run."""


@dataclass(frozen=True)
class Network:
    """A daemon's parts that outlast a run: its DHT node, HTTPS server and client."""

    settings: Settings
    dht: Dht
    server: Server
    client: Client
    uploads: Uploads
    scope: Scope
    monitor: Monitor
    nat: NatTraversal

    @property
    def hosts(self) -> tuple[str, ...]:
        """Where any peer can dial this node. None if they cannot, or before `join`."""
        return self.nat.dialled_hosts

    @property
    def address(self) -> str:
        """What others pass as --bootstrap."""
        outside = self.nat.monitor.outside
        return self.dht.address_at(outside) if outside else self.dht.address

    async def enter(self, waiting: Waiting) -> None:
        """Enter the DHT, only to look things up."""
        if self.settings.outbound_only:
            self.dht.keep_to_bootstraps()
        await self.dht.join_patiently(self.settings.bootstraps, waiting, self.home.peers)

    async def join(self, waiting: Waiting) -> None:
        """Enter the DHT, and find out how to serve. From then on, changes are followed."""
        await self.enter(waiting)
        await self.nat.monitor.test()
        self.home.remember_peers(self.dht.known)

    @property
    def home(self) -> Home:
        return self.settings.home

    def folder_of(self, run_id: str) -> Path:
        return self.home.path / "runs" / run_id

    def new_contact(self, run: RunId, is_listed: bool = False) -> Contact:
        key = self.settings.key.public
        folder = self.folder_of(run.digest)
        contact = Contact(run, key, self.client, folder, self.settings.blocklist, is_listed)
        if self.settings.outbound_only and not contact.is_owner:
            contact.peers.policy.keep_to_owner()
        return contact

    async def open_swarm(self, run: Signed[Run], contact: Contact | None = None) -> Swarm:
        """With no `contact`, the run counts as private until a head says otherwise."""
        store = await asyncio.to_thread(Store, self.folder_of(run.digest), self.settings.max_disk)
        contact = contact or self.new_contact(RunId(run.digest, run.signer))
        return Swarm(run, contact, self.uploads, store)

    async def linger(self) -> None:
        """After a run's end: stay while peers are still learning of it, or downloading."""
        await asyncio.sleep(_LINGER_SECONDS)
        await self.uploads.until_quiet(_LINGER_SECONDS, _LONGEST_LINGER_SECONDS)

    @asynccontextmanager
    async def serve(
        self,
        swarm: Swarm,
        roles: Roles,
        answer: AnswerRpc | None = None,
        rpc_queue: RpcQueue | None = None,
        relays: OwnersRelays | None = None,
    ) -> AsyncIterator[None]:
        """Serve the run, announce that, and stay in touch with its peers and its head."""
        presence = self.presence(swarm)
        exchange, peers = swarm.exchange, swarm.peers
        swarm.peers.own_reach = self.nat.own_reach
        work = [self._stay_known(swarm, presence, roles, relays)]
        if swarm.is_owner:
            work.append(presence.announce_heads())
        else:
            upstream = peers.owner if "relay" in roles else peers.towards_owner
            work += [exchange.follow_head(upstream), exchange.overhear_head()]
        with self.server.serving(swarm.served_run(self.scope, answer, rpc_queue)):
            async with background(*work):
                yield

    def presence(self, swarm: Swarm) -> Presence:
        return Presence(self.dht, swarm.run, self.home.key.public, swarm.heads, swarm.peers)

    async def _stay_known(
        self, swarm: Swarm, presence: Presence, roles: Roles, relays: OwnersRelays | None
    ) -> None:
        """With a new record each time that the way to this node changes, or who may know it."""

        def listed_relays() -> tuple[str, ...]:
            return relays.listed() if relays else ()

        changes = self.nat.monitor.changes
        while True:
            seen = changes.count
            is_public = swarm.heads.is_public
            listed = listed_relays()
            record = self.new_record(swarm.contact, roles, relays=listed)
            swarm.peers.own_reach = self.nat.own_reach
            discover = presence.discover(relays.admits) if relays else presence.discover()
            work = [discover, swarm.exchange.swap_records(record)]
            # A node with no role is only passing through, and would clog the DHT's lists.
            if swarm.is_owner or (self.hosts and roles):
                work.append(presence.announce(record))
            async with background(*work):
                while swarm.heads.is_public == is_public and listed_relays() == listed:
                    if await changes.next(0.5, after=seen):
                        break

    def new_record(
        self, contact: Contact, roles: Roles, relays: tuple[str, ...] = (), proof: str | None = None
    ) -> Signed[NodeRecord] | None:
        """An owner has one even if it has no address, since it tells members which run is on."""
        hosts = self.nat.monitor.reachability.hosts
        rendezvous = self.nat.rendezvous.addresses
        if not (hosts or rendezvous or contact.is_owner):
            return None
        is_public = contact.heads.is_public
        record = NodeRecord(
            sequence=self.home.next_sequence(),
            hosts=hosts,
            port=self.nat.monitor.outer_port(self.server.port),
            certificate=self.server.certificate,
            roles=roles if self.hosts else tuple(role for role in roles if role != "relay"),
            runs=(contact.run.digest,),
            hardware=detect_hardware() if is_public else Hardware(0, 0),
            version=__version__,
            protocol=PROTOCOL,
            rendezvous=rendezvous,
            behind_nat=not self.hosts,
            private=not is_public,
            relays=relays,
            proof=proof,
        )
        return self.home.key.sign(record)


@asynccontextmanager
async def open_network(
    settings: Settings, status: Status | None = None, pages: Mapping[str, Document] | None = None
) -> AsyncIterator[Network]:
    """The monitor reports on `status` too, if there is one, and has these standing `pages`."""
    home = settings.home
    https = Endpoint(settings.endpoint.host, settings.https_port)
    uploads = Uploads(settings.max_upload)
    scope = Scope()

    def gauges() -> dict[str, float]:
        traffic = {"sent_bytes": uploads.sent, "received_bytes": client.received}
        return dht.metrics | traffic | (status.metrics() if status else {})

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        server = await enter(open_server(https, home.path, uploads, settings.blocklist))
        dht = await enter(open_dht(home.key, settings.endpoint, scope, services=NatServices()))
        nat = await enter(open_nat_traversal(settings, dht, server, scope))
        client = await enter(open_client(settings.key, uploads, scope, nat.links))
        trouble = status.trouble if status else lambda: None
        monitor = await enter(open_monitor(settings.monitor, [gauges], trouble, pages))
        await enter(background(dht.stay_joined(settings.bootstraps, home.remember_peers)))
        yield Network(settings, dht, server, client, uploads, scope, monitor, nat)
