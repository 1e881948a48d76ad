"""How long an update takes to reach a swarm, beside the floor, a relay tree and an origin alone.

A whole checkpoint is moved as `shards` shards of 2 MiB, and the time is scaled to its size. So the
slow start, in which few peers have anything to give, weighs more than it would. A delta is moved as
the very pieces that it would have, after it has been encoded, and is then rebuilt.
"""

import math
import random
from dataclasses import dataclass
from itertools import accumulate

from node.nat.hole_puncher import MAX_ASKED
from node.protocol.fields import MiB
from node.transfer.layout import blob_size_for, shard_size_for
from sim.broadcast.hosts import ORIGIN, VirtualHost, World
from sim.clock import Clock

# Mbit/s up and down, and the share of nodes with such a line. The origin has the last.
MIXED_LINKS = {(20.0, 200.0): 0.4, (100.0, 500.0): 0.4, (1000.0, 1000.0): 0.2}
# The payload of a 1,514-byte frame, under TCP with timestamps.
_GOODPUT = 1448 / 1514
# Bytes of a checkpoint a second, on two cores, by `benchmarks/large_checkpoint.py`.
_ENCODE_RATE, _REBUILD_RATE = 138e6, 142e6
_MANIFEST_BYTES_A_SHARD = 215
_SHARD_SIZE, _MOST_PIECES = 2 * MiB, 8192
_KNOWN_PEERS = 48


@dataclass(frozen=True)
class BroadcastPlan:
    """`megabits` gives every host that line. The next three are shares of the nodes.

    With `punching`, those that are `outbound_only` serve all the same, and this share of their
    pairs can meet. With a `delta`, that is the update, to a checkpoint of this `size`.
    """

    nodes: int
    size: float
    shards: int = 256
    megabits: float | None = None
    round_trip: float = 0.08
    seed: int = 0
    outbound_only: float = 0.8
    churn: float = 0.05
    liars: float = 0.02
    punching: float | None = None
    delta: float | None = None


def forecast(plan: BroadcastPlan) -> dict[str, float]:
    random.seed(plan.seed)  # `Peers` shuffles with the shared generator.
    ends: dict[str, float] = {}
    clock, rng = Clock(), random.Random(plan.seed)
    size, (count, piece) = plan.delta or plan.size, _pieces(plan)
    world = World(clock, count, piece, rng, {}, lambda host: ends.update({host.key: clock.now}))
    origin, *nodes = _populate(world, plan)
    serving = [host for host in nodes if host.serves]
    source, slowest = origin.uplink.rate / _GOODPUT, min(h.down for h in nodes) / _GOODPUT
    leavers = rng.sample(nodes, min(round(plan.churn * plan.nodes), plan.nodes - 1))
    staying = plan.nodes - len(leavers)
    floor = size * max(1 / source, 1 / slowest, staying / (source + sum(_uplinks(serving))))
    scale = size / (count * piece)
    # At first only the origin has the manifest, and all ask for it at once.
    manifest = _MANIFEST_BYTES_A_SHARD * plan.size / shard_size_for(int(plan.size))
    queue = plan.nodes * manifest / origin.uplink.rate if plan.delta else 0.0
    dialled, met = ([h for h in serving if h.is_dialled == kind] for kind in (True, False))
    for host in nodes:
        known = rng.sample(dialled, min(len(dialled), _KNOWN_PEERS))
        tried = rng.sample(met, min(len(met), _KNOWN_PEERS))
        linked = [each for each in tried if _can_meet(plan, host, each)][:MAX_ASKED]
        host.start([origin, *known, *linked], queue and rng.uniform(0, queue))
    for host in leavers:
        clock.after(rng.uniform(0, floor / scale), host.leave)
    clock.run(until=lambda: len(ends) == plan.nodes)

    gone = {host.key for host in leavers}
    encode, rebuild = (
        plan.size / rate if plan.delta else 0.0 for rate in (_ENCODE_RATE, _REBUILD_RATE)
    )
    times = sorted(encode + end * scale + rebuild for key, end in ends.items() if key not in gone)
    # At its best: the fastest nodes as relays, with every hop pipelined and evenly loaded.
    trees = [
        max(relays / source, (staying - relays) / total, 1 / slowest)
        for relays, total in enumerate(accumulate(_uplinks(dialled)), 1)
    ]
    alone = max(staying / source, 1 / slowest)
    return {
        "seconds": times[-1],
        "median_seconds": times[len(times) // 2],
        "floor_seconds": floor,
        "relay_tree_seconds": size * min([alone, *trees]),
        "origin_alone_seconds": size * alone,
        "origin_copies": origin.uplink.sent / (count * piece),
        "encode_seconds": encode,
        "rebuild_seconds": rebuild,
    }


def _pieces(plan: BroadcastPlan) -> tuple[int, int]:
    """Their number and size."""
    if not plan.delta:
        return plan.shards, _SHARD_SIZE
    count = min(math.ceil(plan.delta / blob_size_for(int(plan.size))), _MOST_PIECES)
    return count, min(math.ceil(plan.delta / count), blob_size_for(int(plan.size)))


def _uplinks(hosts: list[VirtualHost]) -> list[float]:
    return sorted((host.uplink.rate / _GOODPUT for host in hosts if not host.lies), reverse=True)


def _can_meet(plan: BroadcastPlan, asker: VirtualHost, other: VirtualHost) -> bool:
    """A pair that can, can in both directions."""
    draw = random.Random(f"{plan.seed} {sorted((asker.key, other.key))}").random()
    return asker.is_dialled or draw < (plan.punching or 0.0)


def _populate(world: World, plan: BroadcastPlan) -> list[VirtualHost]:
    rng = world.rng
    links = {(plan.megabits, plan.megabits): 1.0} if plan.megabits else MIXED_LINKS
    lines = [max(links), *rng.choices(list(links), list(links.values()), k=plan.nodes)]
    for number, line in enumerate(lines):
        up, down = (megabits * 1e6 / 8 * _GOODPUT for megabits in line)
        key, latency = str(number) if number else ORIGIN, rng.uniform(0, plan.round_trip)
        world.hosts[key] = VirtualHost(world, key, up, down, latency)
    origin, *nodes = world.hosts.values()
    for host in rng.sample(nodes, round(plan.outbound_only * plan.nodes)):
        host.serves, host.is_dialled = plan.punching is not None, False
    for host in rng.sample(nodes, round(plan.liars * plan.nodes)):
        host.lies = True
    return [origin, *nodes]
