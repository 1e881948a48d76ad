"""One test of reachability: for each IP version, a binding request and a dial-back."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from node.dht.client import Dht
from node.errors import Unavailable
from node.nat.dial_back import ask_dial_back
from node.nat.punching import ObservedAddress, binding_request
from node.protocol.peer import DhtServer
from node.runtime.addresses import Endpoint, is_public, version_of

NatKind = Literal[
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
    """What stands before this node in one IP version. `seen` is the address that peers see."""

    seen: str
    kind: NatKind

    @property
    def is_open(self) -> bool:
        return self.kind in ("public", "forwarded")


@dataclass(frozen=True)
class Reachability:
    """The result of a test.

    `hosts` can be dialled. The node `is_dialled` unless they are all in its second IP version.
    """

    why: str = ""
    hosts: tuple[str, ...] = ()
    is_dialled: bool = False
    open_ips: tuple[str, ...] = ()
    statuses: tuple[NatStatus, ...] = ()

    @property
    def closed_versions(self) -> list[int]:
        return [version_of(each.seen) for each in self.statuses if not each.is_open]

    def without(self, hosts: Collection[str]) -> "Reachability":
        """Unless they are all that it has."""
        others = tuple(host for host in self.hosts if host not in hosts)
        return replace(self, hosts=others or self.hosts)


async def observe(servers: Sequence[DhtServer], port: int = 0) -> ObservedAddress | None:
    """The answer to a binding request at the first server, or failing that at the second."""
    for server in servers[:2]:
        with suppress(Unavailable):
            return await binding_request(server, port)
    return None


async def observe_each_version(
    servers: Sequence[DhtServer], versions: Sequence[int]
) -> dict[int, ObservedAddress]:
    requests = (observe([s for s in servers if s.version == version]) for version in versions)
    found = zip(versions, await asyncio.gather(*requests), strict=True)
    return {version: observed for version, observed in found if observed}


async def probe(
    dht: Dht,
    ports: tuple[int, int],
    certificate: str,
    endpoint: Endpoint,
    observed: dict[int, ObservedAddress],
) -> Reachability | None:
    """None if no peer would test it. `ports` are the outer ones of HTTPS and of the DHT."""
    own = endpoint.hosts()
    statuses = []
    for version in endpoint.versions:
        # With no observed address at all, the servers that were asked may only have been down.
        if observed and version not in observed:
            continue
        if answer := await ask_dial_back(dht, ports, certificate, version):
            is_reached, seen = answer
            kind: NatKind
            if is_reached:
                kind = "public" if seen in own else "forwarded"
            else:
                kind = "firewall" if seen in own else await _router(dht, observed.get(version))
            statuses.append(NatStatus(seen, kind))
    if not statuses:
        return None
    seen_open = tuple(each.seen for each in statuses if each.is_open)
    closed = [version_of(each.seen) for each in statuses if not each.is_open]
    others = [host for host in own if version_of(host) not in closed] if seen_open else []
    if any(map(is_public, seen_open)):  # Strangers have no use for the addresses of a home network.
        hosts = (*seen_open, *filter(is_public, others))
    else:
        hosts = (*others[:6], *seen_open)
    first = statuses[0]
    why = "a peer has dialled back"
    if not first.is_open:
        why = f"a peer could not dial back to {first.seen}, ports {ports[1]}, {ports[0]}"
    hosts = tuple(dict.fromkeys(hosts))[:8]
    return Reachability(why, hosts, first.is_open, seen_open, tuple(statuses))


async def _router(dht: Dht, observed: ObservedAddress | None) -> NatKind:
    """What it does to ports. To tell a symmetric one takes binding requests to two places."""
    if observed is None:
        return "closed"
    if observed.seen.port == observed.own.port:
        return "port-preserving"
    places = {s.ip: s for s in await dht.servers() if s.version == observed.own.version}
    answers = [await observe([each], observed.own.port) for each in list(places.values())[:3]]
    seen = [each.seen for each in answers if each]
    if len(seen) < 2:
        return "port-changing"
    return "port-mapping" if len(set(seen)) == 1 else "symmetric"
