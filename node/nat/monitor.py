"""Keeps what a daemon knows of its line true, and has the DHT say where it is."""

import asyncio
import logging
import time

from node.dht.client import Dht
from node.nat.probe import Reachability, probe, sights_of
from node.nat.punching import ObservedAddress
from node.nat.upnp import PortMapping
from node.net.server import Server
from node.runtime.addresses import Endpoint, is_public, resolve
from node.runtime.concurrency import Condition
from node.settings import Settings

_TICK_SECONDS, _LOOK_SECONDS = 1.0, 10.0
# A user may forward a port at any time. This also renews a port mapping.
_RETEST_SECONDS = 1200.0
# After a doubtful result, and for a node that can learn of a new address only by a dial-back.
_SOON_SECONDS = 30.0
# Some providers give each connection another address. The pause doubles while that goes on.
_CALM_SECONDS = 4.0

#: What changes when a machine moves: its own addresses, and how it looks from outside.
_Place = tuple[frozenset[str], frozenset[tuple[str, str]]]

log = logging.getLogger(__name__)


class ReachabilityMonitor:
    def __init__(
        self, settings: Settings, dht: Dht, server: Server, mapping: PortMapping | None
    ) -> None:
        self.settings = settings
        self.mapping = mapping
        #: Another object after each move, even if it is equal.
        self.reach = Reachability()
        #: Notified when the way to this node changes.
        self.changes = Condition()
        self._dht = dht
        self._server = server
        self._place: _Place = (frozenset(), frozenset())
        self._due = 0.0
        self._is_doubted = False

    @property
    def outside(self) -> Endpoint | None:
        """The DHT's port from outside, where the user or the router has said so."""
        if self.mapping and self.mapping.ip and is_public(self.mapping.ip):
            return Endpoint(self.mapping.ip, self._dht.port)
        return self.settings.announce

    async def test(self, has_moved: bool = False) -> None:
        sights = await self._look()
        found, self._place = await self._find(sights), self._place_of(sights)
        # A line that is full can fail a dial-back, so a node withdraws only after a second one.
        is_worse = not found or (self.reach.is_dialled and not found.is_dialled and not has_moved)
        is_doubted, self._is_doubted = self._is_doubted, is_worse
        if found is None and not self.reach.ways:
            own = self.settings.endpoint.hosts()
            found = Reachability("no peer could test it", own, True, own)
        elif is_worse and not is_doubted:
            found = None
        if found and (has_moved or found != self.reach):
            await self._adopt(found)
        is_soon = self._is_doubted or (self.reach.ways and self.reach.is_dialled and not sights)
        self._due = time.monotonic() + (_SOON_SECONDS if is_soon else _RETEST_SECONDS)

    async def watch(self) -> None:
        """From the first test on."""
        await self.changes.next(None, after=0)
        calm, last_move, next_look = _CALM_SECONDS, 0.0, time.monotonic() + _LOOK_SECONDS
        while not self.settings.outbound_only:
            await asyncio.sleep(_TICK_SECONDS)
            now, before = time.monotonic(), self._place
            if now < next_look and self._place_of({})[0] == before[0]:
                continue
            own, seen = place = self._place_of(await self._look())
            next_look = time.monotonic() + _LOOK_SECONDS
            if seen - before[1] or (own != before[0] and not before[1]):
                is_restless = now - last_move < 4 * calm
                calm = min(2 * calm, _RETEST_SECONDS) if is_restless else _CALM_SECONDS
                await self._move()
                last_move = time.monotonic()
                await asyncio.sleep(calm)
            elif now >= self._due:
                await self._renew_mapping()
                if not seen and self._is_doubted:
                    await self._dht.start_afresh(self.settings.bootstraps)
                await self.test()
            elif own != before[0]:  # It is offline, or does not use that interface.
                self._place, next_look = (place[0], before[1]), now + 2 * _TICK_SECONDS

    async def _move(self) -> None:
        log.info("this machine's address has changed")
        await self._renew_mapping()
        await self._dht.start_afresh(self.settings.bootstraps)
        await self.test(has_moved=True)

    async def _renew_mapping(self) -> None:
        if self.mapping:
            await self.mapping.renew()

    async def _look(self) -> dict[int, ObservedAddress]:
        settings = self.settings
        if settings.outbound_only or not settings.bootstraps:
            return {}
        return await sights_of(await self._dht.servers(), settings.endpoint.versions)

    def _place_of(self, sights: dict[int, ObservedAddress]) -> _Place:
        seen = frozenset((each.own.ip, each.seen.ip) for each in sights.values())
        return frozenset(self.settings.endpoint.hosts()), seen

    async def _find(self, sights: dict[int, ObservedAddress]) -> Reachability | None:
        settings = self.settings
        if settings.outbound_only:
            return Reachability("as asked")
        if announce := settings.announce:
            return Reachability(
                "as asked", (announce.host,), True, tuple(await resolve(announce.host))
            )
        if settings.bootstraps:
            return await probe(self._dht, self._server, settings.endpoint, sights)
        # Its only peers are strangers who came to it, and one could talk it out of serving.
        hosts = (*([self.outside.host] if self.outside else []), *settings.endpoint.hosts())[:8]
        return Reachability("no peer could test it", hosts, True, hosts)

    async def _adopt(self, reach: Reachability) -> None:
        port = self.outside.port if self.outside else self._dht.port
        if reach.is_dialled:
            await self._dht.serve([Endpoint(host, port) for host in reach.hosts])
            await self._dht.explore()
        elif self.reach.is_dialled:
            await self._dht.serve([])
        self.reach = reach
        self.changes.notify()
        log.info("%s", _what_peers_see(reach))


def _what_peers_see(reach: Reachability) -> str:
    first = [way.seen for way in reach.ways] or reach.hosts[:1]
    seen = " and ".join(dict.fromkeys([*first, *filter(is_public, reach.hosts[1:])]))
    if reach.is_dialled:
        return f"serving peers, who will see the address {seen} ({reach.why})"
    if not reach.ways:
        return "outbound only, as asked: only bootstraps, relays and the owner will see its address"
    return (
        f"{reach.why}; serving over connections that it opens itself, to peers who will see the "
        f"address {seen} (--outbound-only prevents that)"
    )
