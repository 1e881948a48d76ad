"""How long an update takes to reach a swarm, beside the floor, a relay tree and an origin alone.

A whole checkpoint is moved as `shards` shards of 2 MiB, and the time is scaled to its size. So the
slow start, in which few peers have anything to give, weighs more than it would. A delta is moved as
the very pieces that it would have, after it has been encoded, and is then rebuilt.
"""

import asyncio
import gc
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

from node.nat.hole_puncher import MAX_ASKED
from node.protocol.fields import MiB
from node.transfer.layout import blob_size_for, shard_size_for
from sim.broadcast.hosts import ORIGIN, HostSpec, VirtualHost
from sim.broadcast.store import HollowUpdate
from sim.virtual.loop import run_virtually

# Mbit/s up and down, and the share of nodes with such a line. The origin has the last.
MIXED_LINKS = {(20.0, 200.0): 0.4, (100.0, 500.0): 0.4, (1000.0, 1000.0): 0.2}
# The payload of a 1,514-byte frame, under TCP with timestamps.
_GOODPUT = 1448 / 1514
# Bytes of a checkpoint a second, on two cores, by `benchmarks/large_checkpoint.py`.
_ENCODE_RATE = 138e6
_REBUILD_RATE = 142e6
_MANIFEST_BYTES_A_SHARD = 215
_SHARD_SIZE = 2 * MiB
_MOST_PIECES = 8192
_KNOWN_PEERS = 48
# Long polls for what neighbours have are most of a forecast's work. So they are slowed in step with
# the size of the swarm, to this long in one of this many nodes.
_POLL_SECONDS = 1.0
_MANY_NODES = 1000


@dataclass(frozen=True)
class BroadcastPlan:
    """A swarm, and the update that is to reach it.

    `megabits` gives every host that line. `outbound_only`, `churn` and `liars` are shares of the
    nodes. With `punching`, those that are `outbound_only` serve all the same, and this share of
    their pairs can be punched. A `delta` is the update to a checkpoint of this `size`.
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
    random.seed(plan.seed)  # `Peers` and `Download` draw from the shared generator.
    rng = random.Random(plan.seed)
    size = plan.delta or plan.size
    count, piece_size = _pieces(plan)
    scale = size / (count * piece_size)
    origin, *nodes = _draw_hosts(plan, rng)
    leavers = rng.sample(nodes, min(round(plan.churn * plan.nodes), plan.nodes - 1))
    staying = plan.nodes - len(leavers)

    source = origin.up / _GOODPUT
    slowest = min(node.down for node in nodes) / _GOODPUT
    serving = _uplinks([node for node in nodes if node.reach != "none"])
    floor = size * max(1 / source, 1 / slowest, staying / (source + sum(serving)))
    alone = max(staying / source, 1 / slowest)
    # At its best: the fastest nodes as relays, with every hop pipelined and evenly loaded.
    dialled = _uplinks([node for node in nodes if node.reach == "dialled"])
    trees = [
        max(relays / source, (staying - relays) / total, 1 / slowest)
        for relays, total in enumerate(accumulate(dialled), 1)
    ]

    leave_at = {node.key: rng.uniform(0, floor / scale) for node in leavers}
    update = HollowUpdate(count, piece_size)
    with _collecting_seldom():
        broadcast = _broadcast(plan, update, [origin, *nodes], leave_at, rng)
        ends, origin_sent = run_virtually(broadcast)
    encode = plan.size / _ENCODE_RATE if plan.delta else 0.0
    rebuild = plan.size / _REBUILD_RATE if plan.delta else 0.0
    times = sorted(encode + end * scale + rebuild for end in ends)
    return {
        "seconds": times[-1],
        "median_seconds": times[len(times) // 2],
        "floor_seconds": floor,
        "relay_tree_seconds": size * min([alone, *trees]),
        "origin_alone_seconds": size * alone,
        "origin_copies": origin_sent / (count * piece_size),
        "encode_seconds": encode,
        "rebuild_seconds": rebuild,
    }


async def _broadcast(
    plan: BroadcastPlan,
    update: HollowUpdate,
    specs: list[HostSpec],
    leave_at: dict[str, float],
    rng: random.Random,
) -> tuple[list[float], float]:
    """When each node that stays has the update, and the bytes that the origin has sent."""
    hosts: dict[str, VirtualHost] = {}
    poll_seconds = _POLL_SECONDS * min(1.0, plan.nodes / _MANY_NODES)
    for spec in specs:
        hosts[spec.key] = VirtualHost(spec, update, hosts, poll_seconds)
    origin, *nodes = hosts.values()
    _introduce(plan, origin, nodes, rng)
    # At first only the origin has the manifest, and all ask for it at once.
    manifest_size = _MANIFEST_BYTES_A_SHARD * plan.size / shard_size_for(int(plan.size))
    queue = plan.nodes * manifest_size / origin.spec.up if plan.delta else 0.0
    downloads = {
        node.spec.key: asyncio.create_task(node.download(rng.uniform(0, queue))) for node in nodes
    }
    loop = asyncio.get_running_loop()
    for key, when in leave_at.items():
        loop.call_at(when, hosts[key].leave)
        loop.call_at(when, downloads[key].cancel)
    ends = await asyncio.gather(*(task for key, task in downloads.items() if key not in leave_at))
    return ends, origin.uplink.sent


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A swarm has many thousands of waiting tasks, which each collection of garbage goes over."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _introduce(
    plan: BroadcastPlan, origin: VirtualHost, nodes: list[VirtualHost], rng: random.Random
) -> None:
    """Give each host the peers that it would have heard of, and could connect to."""
    dialled = [node for node in nodes if node.spec.reach == "dialled"]
    behind_nat = [node for node in nodes if node.spec.reach == "punched"]
    origin.learn_of(dialled)
    for node in nodes:
        known = rng.sample(dialled, min(len(dialled), _KNOWN_PEERS))
        tried = rng.sample(behind_nat, min(len(behind_nat), _KNOWN_PEERS))
        linked = [each for each in tried if _can_link(plan, node.spec, each.spec)]
        node.learn_of([origin, *known, *linked[:MAX_ASKED]])


def _pieces(plan: BroadcastPlan) -> tuple[int, int]:
    """Their number and size."""
    if not plan.delta:
        return plan.shards, _SHARD_SIZE
    count = min(math.ceil(plan.delta / blob_size_for(int(plan.size))), _MOST_PIECES)
    return count, min(math.ceil(plan.delta / count), blob_size_for(int(plan.size)))


def _uplinks(hosts: list[HostSpec]) -> list[float]:
    return sorted((host.up / _GOODPUT for host in hosts if not host.lies), reverse=True)


def _can_link(plan: BroadcastPlan, asker: HostSpec, other: HostSpec) -> bool:
    """A pair that can be punched, can in both directions."""
    draw = random.Random(f"{plan.seed} {sorted((asker.key, other.key))}").random()
    return asker.reach == "dialled" or draw < (plan.punching or 0.0)


def _draw_hosts(plan: BroadcastPlan, rng: random.Random) -> list[HostSpec]:
    """The origin, and then the nodes."""
    links = {(plan.megabits, plan.megabits): 1.0} if plan.megabits else MIXED_LINKS
    lines = [max(links), *rng.choices(list(links), list(links.values()), k=plan.nodes)]
    hosts = []
    for number, line in enumerate(lines):
        up, down = (megabits * 1e6 / 8 * _GOODPUT for megabits in line)
        key = str(number) if number else ORIGIN
        hosts.append(HostSpec(key, up, down, latency=rng.uniform(0, plan.round_trip)))
    nodes = hosts[1:]
    for node in rng.sample(nodes, round(plan.outbound_only * plan.nodes)):
        node.reach = "none" if plan.punching is None else "punched"
    for node in rng.sample(nodes, round(plan.liars * plan.nodes)):
        node.lies = True
    return hosts
