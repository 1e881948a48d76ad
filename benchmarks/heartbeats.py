"""The share of a core that a trainer spends on 1,000 members, each beating every 15 s.

    .venv/bin/python benchmarks/heartbeats.py

Each member has its own key and TLS connection, straight to the trainer, with no relay. All are
admitted in one round, and the next two are measured. The peer is the same trainer with no members.
"""

import asyncio
import resource
import time
from contextlib import AsyncExitStack

import psutil
from loopback import open_run

from node.dht import entries
from node.dht.client import open_dht
from node.net.client import open_client
from node.net.peers import Peer
from node.net.uploads import Uploads
from node.protocol.envelope import Key, kind_of, verify
from node.protocol.fields import MiB, encode
from node.protocol.peer import Hardware, NodeRecord
from node.protocol.pool import HEARTBEAT_SECONDS, Heartbeat, Parcel, open_parcel
from node.runtime.addresses import Endpoint

MEMBERS, ROUNDS = 1000, 3


async def share_of_a_core(trainer: psutil.Process, seconds: float) -> float:
    before = sum(trainer.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return (sum(trainer.cpu_times()[:2]) - before) / seconds


async def main() -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    with open_run() as (run, ready):
        idle = await share_of_a_core(run.daemons["trainer"], 10)
        async with open_dht(Key(), Endpoint("127.0.0.1", 0)) as dht:
            await dht.join([run.joining[1]])
            (owner,) = await dht.providers(entries.RUNS_TOPIC)
            peer = Peer(verify(await dht.get(entries.node_key(owner)), NodeRecord))

        async def member(number: int) -> None:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(open_client(key := Key(), Uploads(None)))
                for turn in range(ROUNDS):
                    due = start + (turn + number / MEMBERS) * HEARTBEAT_SECONDS
                    await asyncio.sleep(due - time.monotonic())
                    beat = Heartbeat(
                        turn, str(number), ("inference",), ("number",), Hardware(1, 1), ""
                    )
                    parcel = encode(Parcel((key.sign(beat, ready["run"]).raw,)))
                    reply = await client.request(peer, f"runs/{ready['run']}/calls", MiB, parcel)
                    assert kind_of(open_parcel(reply).records[1]) == "standing"

        start = time.monotonic() + 2
        members = asyncio.gather(*map(member, range(MEMBERS)))
        await asyncio.sleep(2 + HEARTBEAT_SECONDS)
        busy = await share_of_a_core(run.daemons["trainer"], (ROUNDS - 1) * HEARTBEAT_SECONDS)
        await members
        alive = run.command("trainer", "nodes", "--home", "trainer").count(" alive ")
    print(f"{alive} members alive: {busy:.1%} of a core, against {idle:.1%} with none")


if __name__ == "__main__":
    asyncio.run(main())
