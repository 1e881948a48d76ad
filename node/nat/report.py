"""A line in words, for `doctor` and `status`."""

from node.nat.hole_puncher import HolePuncher
from node.nat.monitor import ReachabilityMonitor
from node.nat.probe import Kind
from node.nat.rendezvous_client import RendezvousClient
from node.runtime.addresses import version_of
from node.runtime.status import NatReport

_KINDS: dict[Kind, str] = {
    "public": "open to connections",
    "forwarded": "behind a router that forwards its ports",
    "firewall": "behind a firewall",
    "port-preserving": "behind a NAT that keeps ports",
    "port-mapping": "behind a NAT that maps each port alike for all peers",
    "port-changing": "behind a NAT that changes ports, and may be symmetric",
    "symmetric": "behind a symmetric NAT, which cannot be punched",
    "closed": "behind a NAT",
}


def describe(
    line: ReachabilityMonitor, rendezvous: RendezvousClient, hole_puncher: HolePuncher | None
) -> NatReport:
    reach = line.reach
    if hole_puncher is None:
        return NatReport({}, "not tested", "outbound only, as asked: it serves nothing")
    kinds: dict[str, str] = {f"ipv{version_of(way.seen)}": way.kind for way in reach.ways}
    ways = [f"IPv{version_of(way.seen)} {way.seen}, {_KINDS[way.kind]}" for way in reach.ways]
    count, links = len({each.key for each in rendezvous.addresses}), len(hole_puncher.served.links)
    reached = [f"reachable at {reach.hosts[0]}"] if reach.hosts else []
    if count:
        text = f"over connections that it opens when a peer asks (introducers: {count}"
        reached.append(f"{text}, peers served: {links}, out of reach: {len(hole_puncher.pauses)})")
    said = ", and ".join(reached) or "not at all, so it works but serves nothing"
    text = "; ".join(ways) or f"not tested ({reach.why})"
    return NatReport(kinds, text, said, _advice(line, count), links)


def _advice(line: ReachabilityMonitor, rendezvous: int) -> str:
    reach, mapping = line.reach, line.mapping
    if reach.is_dialled:
        return ""
    advice = []
    if not rendezvous:
        advice.append("no bootstrap or peer arranges meetings; they may need an upgrade")
    ports = "two ports that you fix with --listen and --https-port"
    if reach.ways and reach.ways[0].kind == "firewall":
        advice.append(f"to be reachable, have the firewall admit {ports}")
    elif mapping:
        cause = mapping.problem or "the router mapped the ports, but more stands in the way"
        advice.append(f"{cause}; try forwarding {ports}")
    else:
        advice.append(f"to be reachable, pass --upnp, or have the router forward {ports}")
    if all(version_of(way.seen) == 4 and way.kind != "port-preserving" for way in reach.ways):
        advice.append("with IPv6 it could meet more peers")
    return "; ".join(advice)
