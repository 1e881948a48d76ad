"""Lookups among 50 DHT nodes on loopback after 30% have died, beside the `kademlia` package.

    make install EXTRAS=compute,dev,bench
    .venv/bin/python benchmarks/dht_churn.py

Twenty records are each stored twice. Then 15 nodes go, the bootstrap among them: ten close and
five freeze, which for UDP is the same. Random survivors make 200 lookups, one at a time. All nodes
share one process.
"""

import asyncio
import logging
import random
import statistics
import threading
import time
from contextlib import AsyncExitStack

import smoke

from node.dht import entries
from node.dht.client import open_dht
from node.protocol.envelope import Key
from node.protocol.peer import Hardware, NodeRecord
from node.runtime.addresses import Endpoint

NODES = smoke.pick(50, 6)
GONE = smoke.pick(15, 2)
FROZEN = smoke.pick(5, 1)
RECORDS = smoke.pick(20, 2)
LOOKUPS = smoke.pick(200, 2)
RNG = random.Random(0)


async def measure(name: str, puts: list, gets: list, kill) -> None:
    newest = {}
    for key in (Key() for _ in range(RECORDS)):
        for sequence in (1, 2):
            record = NodeRecord(sequence, ("127.0.0.1",), 1, "0" * 64, (), (), Hardware(1, 1), "")
            newest[entries.node_key(key.public)] = raw = key.sign(record).raw
            await RNG.choice(puts)(entries.node_key(key.public), raw)
    await kill()
    seconds = []
    right = 0
    for wanted in RNG.choices(list(newest), k=LOOKUPS):
        start = time.monotonic()
        right += await RNG.choice(gets[GONE:])(wanted) == newest[wanted]
        seconds.append(time.monotonic() - start)
    print(
        f"{name:<9}{right} of {LOOKUPS} newest; {sum(s < 3 for s in seconds)} within 3 s; median "
        f"{statistics.median(seconds):.3f} s, 95% {statistics.quantiles(seconds, n=20)[-1]:.2f} s",
        flush=True,
    )


async def ours() -> None:
    stacks = [AsyncExitStack() for _ in range(NODES)]
    nodes = []
    thawed = threading.Event()
    for stack in stacks:
        node = await stack.enter_async_context(open_dht(Key(), Endpoint("127.0.0.1", 0)))
        nodes.append(node)
        await node.serve([Endpoint("127.0.0.1", node.port)])
        await node.join([nodes[0].address])

    async def kill() -> None:
        await asyncio.gather(*(stack.aclose() for stack in stacks[: GONE - FROZEN]))
        for node in nodes[GONE - FROZEN : GONE]:
            node.call_soon(thawed.wait)

    try:
        await measure("ours", [n.put for n in nodes], [n.get for n in nodes], kill)
    finally:
        thawed.set()
        await asyncio.gather(*(stack.aclose() for stack in stacks))


async def theirs() -> None:
    from kademlia.network import Server

    logging.disable(logging.CRITICAL)
    nodes = [Server() for _ in range(NODES)]
    for node in nodes:
        await node.listen(0, "127.0.0.1")
        if node is not nodes[0]:
            await node.bootstrap([nodes[0].transport.get_extra_info("sockname")])

    async def kill() -> None:
        for node in nodes[:GONE]:
            node.stop()

    await measure("kademlia", [n.set for n in nodes], [n.get for n in nodes], kill)


if __name__ == "__main__":
    asyncio.run(ours())
    if smoke.has("kademlia"):
        asyncio.run(theirs())
