"""One test of a line: for each IP version, a look at this node from outside, and a dial-back."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from node.dht.client import Dht
from node.errors import Unavailable
from node.nat.punching import ObservedAddress, binding_request
from node.net.server import Server
from node.protocol.peer import DhtServer
from node.runtime.addresses import Endpoint, is_public, version_of

Kind = Literal[
    "public",
    "forwarded",
    "firewall",
    "port-preserving",
    "port-mapping",
    "port-changing",
    "symmetric",
    "closed",
]


@dataclass(frozen=True)
class NatStatus:
    """The line in one IP version. `seen` is the address that peers see."""

    seen: str
    kind: Kind

    @property
    def is_open(self) -> bool:
        return self.kind in ("public", "forwarded")


@dataclass(frozen=True)
class Reachability:
    """`hosts` can be dialled. It `is_dialled` unless they are all in its second IP version."""

    why: str = ""
    hosts: tuple[str, ...] = ()
    is_dialled: bool = False
    open_ips: tuple[str, ...] = ()
    ways: tuple[NatStatus, ...] = ()

    @property
    def closed_versions(self) -> list[int]:
        return [version_of(way.seen) for way in self.ways if not way.is_open]


async def first_sight(servers: Sequence[DhtServer], port: int = 0) -> ObservedAddress | None:
    for server in servers[:2]:
        with suppress(Unavailable):
            return await binding_request(server, port)
    return None


async def sights_of(
    servers: Sequence[DhtServer], versions: Sequence[int]
) -> dict[int, ObservedAddress]:
    looks = (first_sight([s for s in servers if s.version == version]) for version in versions)
    found = zip(versions, await asyncio.gather(*looks), strict=True)
    return {version: sight for version, sight in found if sight}


async def probe(
    dht: Dht, server: Server, endpoint: Endpoint, sights: dict[int, ObservedAddress]
) -> Reachability | None:
    """None if no peer would test it."""
    own, ways = endpoint.hosts(), []
    for version in endpoint.versions:
        # With no sight at all, the servers that were asked may only have been down.
        is_worth = version in sights or not sights
        if is_worth and (answer := await dht.dial_back(server.port, server.certificate, version)):
            reached, seen = answer
            if reached:
                ways.append(NatStatus(seen, "public" if seen in own else "forwarded"))
            else:
                kind = "firewall" if seen in own else await _router(dht, sights.get(version))
                ways.append(NatStatus(seen, kind))
    if not ways:
        return None
    seen_open = tuple(way.seen for way in ways if way.is_open)
    closed = [version_of(way.seen) for way in ways if not way.is_open]
    others = [host for host in own if version_of(host) not in closed] if seen_open else []
    if any(map(is_public, seen_open)):  # Strangers have no use for the addresses of a home network.
        hosts = (*seen_open, *filter(is_public, others))
    else:
        hosts = (*others[:6], *seen_open)
    why = "a peer has dialled back"
    if not ways[0].is_open:
        why = f"a peer could not dial back to {ways[0].seen}, ports {dht.port}, {server.port}"
    return Reachability(
        why, tuple(dict.fromkeys(hosts))[:8], ways[0].is_open, seen_open, tuple(ways)
    )


async def _router(dht: Dht, sight: ObservedAddress | None) -> Kind:
    """What it does to ports. To tell a symmetric one takes looks from two places."""
    if sight is None:
        return "closed"
    if sight.seen.port == sight.own.port:
        return "port-preserving"
    places = {s.ip: s for s in await dht.servers() if s.version == sight.own.version}
    looks = [await first_sight([each], sight.own.port) for each in list(places.values())[:3]]
    seen = [each.seen for each in looks if each]
    if len(seen) < 2:
        return "port-changing"
    return "port-mapping" if len(set(seen)) == 1 else "symmetric"
