"""A node's parts for NAT traversal, put together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from node.dht.client import Dht
from node.nat.connector import LinkConnector
from node.nat.hole_puncher import HolePuncher
from node.nat.monitor import ReachabilityMonitor
from node.nat.rendezvous import request_punch
from node.nat.rendezvous_client import RendezvousClient
from node.nat.report import describe
from node.nat.upnp import open_mapping
from node.net.peers import OwnReach
from node.net.server import Server
from node.runtime.addresses import Scope
from node.runtime.concurrency import background
from node.runtime.status import NatReport
from node.settings import Settings


@dataclass(frozen=True)
class NatTraversal:
    """How peers get to this node. An outbound-only one has no `hole_puncher` and no `links`."""

    monitor: ReachabilityMonitor
    rendezvous: RendezvousClient
    hole_puncher: HolePuncher | None
    links: LinkConnector | None

    @property
    def dialled_hosts(self) -> tuple[str, ...]:
        """Where any peer can dial this node. None if they cannot, or before the first test."""
        reachability = self.monitor.reachability
        return reachability.hosts if reachability.is_dialled else ()

    @property
    def own_reach(self) -> OwnReach:
        if self.dialled_hosts:
            return "dialled"
        if self.rendezvous.addresses or self.monitor.reachability.hosts:
            return "punched"
        return "none"

    def describe(self) -> NatReport:
        return describe(self.monitor, self.rendezvous, self.hole_puncher)


@asynccontextmanager
async def open_nat_traversal(
    settings: Settings, dht: Dht, server: Server, scope: Scope
) -> AsyncIterator[NatTraversal]:
    """It follows changes of address once its monitor has been told to `test` for the first time."""
    async with AsyncExitStack() as stack:
        mapping = None
        if settings.maps_ports:
            mapping = await stack.enter_async_context(open_mapping((dht.port, server.port)))
        monitor = ReachabilityMonitor(settings, dht, server, mapping)
        hole_puncher = None
        links = None
        if not settings.outbound_only:
            hole_puncher = HolePuncher(
                settings.home.key,
                server,
                open_hosts=lambda: monitor.reachability.open_ips,
                request_punch=partial(request_punch, dht),
                scope=scope,
                blocklist=settings.blocklist,
                outer_port=monitor.outer_port,
            )
            await stack.enter_async_context(aclosing(hole_puncher))
            links = LinkConnector(hole_puncher)
        rendezvous = RendezvousClient(dht, monitor, hole_puncher)
        async with background(monitor.watch(), rendezvous.keep()):
            yield NatTraversal(monitor, rendezvous, hole_puncher, links)
