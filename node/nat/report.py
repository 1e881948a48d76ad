"""A node's reachability in words, for `doctor` and `status`."""

from node.nat.hole_puncher import HolePuncher
from node.nat.monitor import ReachabilityMonitor
from node.nat.probe import NatKind
from node.nat.rendezvous_client import RendezvousClient
from node.runtime.addresses import version_of
from node.runtime.status import NatReport

_KINDS: dict[NatKind, str] = {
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
    monitor: ReachabilityMonitor, rendezvous: RendezvousClient, hole_puncher: HolePuncher | None
) -> NatReport:
    if hole_puncher is None:
        return NatReport({}, "not tested", "outbound only, as asked: it serves nothing")
    reachability = monitor.reachability
    kinds: dict[str, str] = {}
    found = []
    for status in reachability.statuses:
        version = version_of(status.seen)
        kinds[f"ipv{version}"] = status.kind
        found.append(f"IPv{version} {status.seen}, {_KINDS[status.kind]}")
    servers = len({each.key for each in rendezvous.addresses})
    links = len(hole_puncher.served.links)
    reached = []
    if reachability.hosts:
        reached.append(f"reachable at {reachability.hosts[0]}")
    if servers:
        reached.append(
            f"over connections that it opens when a peer asks (rendezvous servers: {servers}, "
            f"peers served: {links}, out of reach: {len(hole_puncher.backoff)})"
        )
    return NatReport(
        kinds,
        "; ".join(found) or f"not tested ({reachability.why})",
        ", and ".join(reached) or "not at all, so it works but serves nothing",
        _advice(monitor, has_rendezvous=servers > 0),
        links,
    )


def _advice(monitor: ReachabilityMonitor, has_rendezvous: bool) -> str:
    if monitor.reachability.is_dialled:
        return ""
    statuses = monitor.reachability.statuses
    advice = []
    if not has_rendezvous:
        advice.append("no bootstrap or peer is a rendezvous server; they may need an upgrade")
    ports = "two ports that you fix with --listen and --https-port"
    if statuses and statuses[0].kind == "firewall":
        advice.append(f"to be reachable, have the firewall admit {ports}")
    elif monitor.mapping:
        cause = monitor.mapping.problem or "the router mapped the ports, but more stands in the way"
        advice.append(f"{cause}; try forwarding {ports}")
    else:
        advice.append(f"to be reachable, pass --upnp, or have the router forward {ports}")
    if all(version_of(each.seen) == 4 and each.kind != "port-preserving" for each in statuses):
        advice.append("with IPv6 it could punch through to more peers")
    return "; ".join(advice)
