"""Keeps what a daemon knows of its reachability true, and has the DHT say where it is."""

import asyncio
import logging
from typing import NamedTuple

from node.dht.client import Dht
from node.nat.probe import Reachability, observe_each_version, probe
from node.nat.punching import ObservedAddress
from node.nat.upnp import PortMapping
from node.net.server import Server
from node.runtime.addresses import Endpoint, is_public, resolve
from node.runtime.concurrency import Condition, loop_time
from node.settings import Settings

_TICK_SECONDS = 1.0
_OBSERVE_SECONDS = 10.0
# A user may forward a port at any time. This also renews a port mapping.
_RETEST_SECONDS = 1200.0
# After a doubtful result, and for a node that can learn of a new address only by a dial-back.
_SOON_SECONDS = 30.0
# Some providers give each connection another address. The pause doubles while that goes on.
_CALM_SECONDS = 4.0

log = logging.getLogger(__name__)


class _Place(NamedTuple):
    """What changes when a machine moves."""

    hosts: frozenset[str] = frozenset()
    #: For each IP version, the address that a binding request left from, and the observed one.
    observed: frozenset[tuple[str, str]] = frozenset()


class ReachabilityMonitor:
    """Tests whether peers can dial this node, and notices when it has a new address."""

    def __init__(
        self, settings: Settings, dht: Dht, server: Server, mapping: PortMapping | None
    ) -> None:
        self.settings = settings
        self.mapping = mapping
        #: Another object after each move, even if it is equal.
        self.reachability = Reachability()
        #: Notified when the way to this node changes.
        self.changes = Condition()
        self._dht = dht
        self._server = server
        self._place = _Place()
        self._due = 0.0
        self._is_doubted = False

    @property
    def outside(self) -> Endpoint | None:
        """The DHT's port from outside, where the user or the router has said so."""
        if self.mapping and self.mapping.ip and is_public(self.mapping.ip):
            return Endpoint(self.mapping.ip, self.outer_port(self._dht.port))
        return self.settings.announce

    def outer_port(self, own: int) -> int:
        """The port at which peers reach this one of ours."""
        return self.mapping.outer.get(own, own) if self.mapping and self.mapping.ip else own

    async def test(self, has_moved: bool = False) -> None:
        observed = await self._observe()
        found = await self._find(observed)
        if found and self._has_other_ports():
            # A record has one port, and the router's is of no use at this machine's own addresses.
            found = found.without(self.settings.endpoint.hosts())
        self._place = self._place_of(observed)
        known = self.reachability
        # A line that is full can fail a dial-back, so a node withdraws only after a second one.
        is_worse = not found or (known.is_dialled and not found.is_dialled and not has_moved)
        was_doubted = self._is_doubted
        self._is_doubted = is_worse
        if found is None and not known.statuses:
            own = self.settings.endpoint.hosts()
            found = Reachability("no peer could test it", own, True, own)
        elif is_worse and not was_doubted:
            found = None
        if found and (has_moved or found != known):
            await self._adopt(found)
        is_blind = self.reachability.statuses and self.reachability.is_dialled and not observed
        pause = _SOON_SECONDS if self._is_doubted or is_blind else _RETEST_SECONDS
        self._due = loop_time() + pause

    async def watch(self) -> None:
        """Test again whenever the machine has moved or a test is due, from the first one on."""
        await self.changes.next(None, after=0)
        calm = _CALM_SECONDS
        last_move = 0.0
        observe_at = loop_time() + _OBSERVE_SECONDS
        while not self.settings.outbound_only:
            await asyncio.sleep(_TICK_SECONDS)
            now = loop_time()
            before = self._place
            if now < observe_at and self._place_of({}).hosts == before.hosts:
                continue
            place = self._place_of(await self._observe())
            observe_at = loop_time() + _OBSERVE_SECONDS
            has_other_hosts = place.hosts != before.hosts
            if place.observed - before.observed or (has_other_hosts and not before.observed):
                is_restless = now - last_move < 4 * calm
                calm = min(2 * calm, _RETEST_SECONDS) if is_restless else _CALM_SECONDS
                await self._move()
                last_move = loop_time()
                await asyncio.sleep(calm)
            elif now >= self._due:
                has_other_ports = await self._renew_mapping()
                if not place.observed and self._is_doubted:
                    await self._dht.start_afresh(self.settings.bootstraps)
                await self.test(has_moved=has_other_ports)
            elif has_other_hosts:  # It is offline, or does not use that interface.
                self._place = _Place(place.hosts, before.observed)
                observe_at = now + 2 * _TICK_SECONDS

    async def _move(self) -> None:
        log.info("this machine's address has changed")
        await self._renew_mapping()
        await self._dht.start_afresh(self.settings.bootstraps)
        await self.test(has_moved=True)

    def _has_other_ports(self) -> bool:
        return any(self.outer_port(own) != own for own in (self._dht.port, self._server.port))

    async def _renew_mapping(self) -> bool:
        """Whether peers must now dial other ports."""
        own = (self._dht.port, self._server.port)
        before = list(map(self.outer_port, own))
        if self.mapping:
            await self.mapping.renew()
        return list(map(self.outer_port, own)) != before

    async def _observe(self) -> dict[int, ObservedAddress]:
        settings = self.settings
        if settings.outbound_only or not settings.bootstraps:
            return {}
        return await observe_each_version(await self._dht.servers(), settings.endpoint.versions)

    def _place_of(self, observed: dict[int, ObservedAddress]) -> _Place:
        seen = frozenset((each.own.ip, each.seen.ip) for each in observed.values())
        return _Place(frozenset(self.settings.endpoint.hosts()), seen)

    async def _find(self, observed: dict[int, ObservedAddress]) -> Reachability | None:
        settings = self.settings
        if settings.outbound_only:
            return Reachability("as asked")
        if announce := settings.announce:
            ips = tuple(await resolve(announce.host))
            return Reachability("as asked", (announce.host,), True, ips)
        if settings.bootstraps:
            ports = (self.outer_port(self._server.port), self.outer_port(self._dht.port))
            certificate = self._server.certificate
            return await probe(self._dht, ports, certificate, settings.endpoint, observed)
        # Its only peers are strangers who came to it, and one could talk it out of serving.
        hosts = settings.endpoint.hosts()
        if self.outside:
            hosts = (self.outside.host, *hosts)
        hosts = hosts[:8]
        return Reachability("no peer could test it", hosts, True, hosts)

    async def _adopt(self, reachability: Reachability) -> None:
        port = self.outside.port if self.outside else self.outer_port(self._dht.port)
        if reachability.is_dialled:
            await self._dht.serve([Endpoint(host, port) for host in reachability.hosts])
            await self._dht.explore()
        elif self.reachability.is_dialled:
            await self._dht.serve([])
        self.reachability = reachability
        self.changes.notify()
        log.info("%s", _what_peers_see(reachability))


def _what_peers_see(reachability: Reachability) -> str:
    first = [status.seen for status in reachability.statuses] or reachability.hosts[:1]
    seen = " and ".join(dict.fromkeys([*first, *filter(is_public, reachability.hosts[1:])]))
    if reachability.is_dialled:
        return f"serving peers, who will see the address {seen} ({reachability.why})"
    if not reachability.statuses:
        return "outbound only, as asked: only bootstraps, relays and the owner will see its address"
    return (
        f"{reachability.why}; serving over connections that it opens itself, to peers who will "
        f"see the address {seen} (--outbound-only prevents that)"
    )
