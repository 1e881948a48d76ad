"""How long an update takes to reach a swarm, beside the floor, a relay tree and an origin alone.

The swarm moves `shards` shards of 2 MiB, and the time is scaled to the size that was asked about.
So the slow start, in which few peers have anything to give, weighs more than it would.
"""

import random
from dataclasses import dataclass
from itertools import accumulate

from sim.clock import Clock
from sim.scale.hosts import ORIGIN, SHARD_SIZE, Host, World

# Mbit/s up and down, and the share of nodes with such a line. The origin has the last.
MIXED_LINKS = {(20.0, 200.0): 0.4, (100.0, 500.0): 0.4, (1000.0, 1000.0): 0.2}
# The payload of a 1,514-byte frame, under TCP with timestamps.
_GOODPUT = 1448 / 1514
# Bytes a second at which a finished download is hashed again and synced to disk.
_CHECK_RATE = 400e6
_KNOWN_PEERS = 48


@dataclass(frozen=True)
class Plan:
    """`megabits` gives every host that line. The last three are shares of the nodes."""

    nodes: int
    size: float
    shards: int = 256
    megabits: float | None = None
    round_trip: float = 0.08
    seed: int = 0
    outbound_only: float = 0.8
    churn: float = 0.05
    liars: float = 0.02


def forecast(plan: Plan) -> dict[str, float]:
    random.seed(plan.seed)  # `Peers` shuffles with the shared generator.
    ends: dict[str, float] = {}
    clock, rng = Clock(), random.Random(plan.seed)
    world = World(clock, plan.shards, rng, {}, lambda host: ends.update({host.key: clock.now}))
    origin, *nodes = _populate(world, plan)
    serving = [host for host in nodes if host.serves]
    uplinks = sorted((h.uplink.rate / _GOODPUT for h in serving if not h.lies), reverse=True)
    source, slowest = origin.uplink.rate / _GOODPUT, min(h.down for h in nodes) / _GOODPUT
    leavers = rng.sample(nodes, min(round(plan.churn * plan.nodes), plan.nodes - 1))
    staying = plan.nodes - len(leavers)
    floor = plan.size * max(1 / source, 1 / slowest, staying / (source + sum(uplinks)))
    scale = plan.size / (plan.shards * SHARD_SIZE)
    for host in nodes:
        host.start([origin, *rng.sample(serving, min(len(serving), _KNOWN_PEERS))])
    for host in leavers:
        clock.after(rng.uniform(0, floor / scale), host.leave)
    clock.run(until=lambda: len(ends) == plan.nodes)

    gone = {host.key for host in leavers}
    times = sorted(
        end * scale + plan.size / _CHECK_RATE for k, end in ends.items() if k not in gone
    )
    # At its best: the fastest nodes as relays, with every hop pipelined and evenly loaded.
    trees = [
        max(count / source, (staying - count) / total, 1 / slowest)
        for count, total in enumerate(accumulate(uplinks), 1)
    ]
    alone = max(staying / source, 1 / slowest)
    return {
        "seconds": times[-1],
        "median_seconds": times[len(times) // 2],
        "floor_seconds": floor,
        "relay_tree_seconds": plan.size * min([alone, *trees]),
        "origin_alone_seconds": plan.size * alone,
        "origin_copies": origin.uplink.sent / (plan.shards * SHARD_SIZE),
    }


def _populate(world: World, plan: Plan) -> list[Host]:
    rng = world.rng
    links = {(plan.megabits, plan.megabits): 1.0} if plan.megabits else MIXED_LINKS
    lines = [max(links), *rng.choices(list(links), list(links.values()), k=plan.nodes)]
    for number, line in enumerate(lines):
        up, down = (megabits * 1e6 / 8 * _GOODPUT for megabits in line)
        key, latency = str(number) if number else ORIGIN, rng.uniform(0, plan.round_trip)
        world.hosts[key] = Host(world, key, up, down, latency)
    origin, *nodes = world.hosts.values()
    for host in rng.sample(nodes, round(plan.outbound_only * plan.nodes)):
        host.serves = False
    for host in rng.sample(nodes, round(plan.liars * plan.nodes)):
        host.lies = True
    return [origin, *nodes]
