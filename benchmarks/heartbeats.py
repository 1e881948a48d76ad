"""The share of a core that a trainer spends on 250, 500 and 1,000 members.

    .venv/bin/python benchmarks/heartbeats.py [MEMBERS...]

Each member has its own key and TLS connections, straight to the trainer, with no relay. It beats
every 15 s and always has a request for work open: half ask for slots, and half for jobs. Five times
a second the owner gives an order that changes nothing, which stands for the events of a busy run.
The run is paused, so that every request is held. All members are admitted in one round, and the
next two are measured. The peer is the same trainer with the same commands and no members.
"""

import asyncio
import itertools
import resource
import sys
from pathlib import Path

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
from node.protocol.pool import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    JobRequest,
    LeaseRequest,
    Message,
    open_message,
)
from node.protocol.version import PROTOCOL
from node.runtime.addresses import Endpoint
from node.runtime.concurrency import background
from trainer.cli.control import ask_trainer

ROUNDS = 3


async def share_of_a_core(trainer: psutil.Process, seconds: float) -> float:
    before = sum(trainer.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return (sum(trainer.cpu_times()[:2]) - before) / seconds


async def keep_ordering(home: Path) -> None:
    while True:
        await asyncio.to_thread(ask_trainer, home, "pause")
        await asyncio.sleep(0.2)


async def member(owner: Peer, run_id: str, role: str, delay: float) -> None:
    key, sequence = Key(), itertools.count().__next__

    async def call(body) -> list[str]:
        message = encode(Message((key.sign(body, run_id).raw,)))
        reply = await client.request(owner, f"runs/{run_id}/calls", MiB, message, HEARTBEAT_SECONDS)
        return [kind_of(each) for each in open_message(reply).records]

    async def beat() -> None:
        body = Heartbeat(sequence(), role, (role,), ("number",), Hardware(1, 1), "", {}, PROTOCOL)
        assert "standing" in await call(body)

    async def keep_asking() -> None:
        while True:
            is_worker = role == "inference"
            assert "refusal" not in await call(
                LeaseRequest(sequence(), {}, 8) if is_worker else JobRequest(sequence())
            )

    await asyncio.sleep(delay)
    async with open_client(key, Uploads(None)) as client:
        await beat()
        async with background(keep_asking()):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await beat()


async def measure(count: int) -> None:
    with open_run() as (run, ready):
        async with open_dht(Key(), Endpoint("127.0.0.1", 0)) as dht:
            await dht.join([run.joining[1]])
            while not (owners := await dht.providers(entries.RUNS_TOPIC)):
                await asyncio.sleep(1)
            owner = Peer(verify(await dht.get(entries.node_key(owners[0])), NodeRecord))
        members = (
            member(
                owner,
                ready["run"],
                ("inference", "validator")[n % 2],
                n / count * HEARTBEAT_SECONDS,
            )
            for n in range(count)
        )
        async with background(keep_ordering(run.folder / "trainer")):
            idle = await share_of_a_core(run.daemons["trainer"], 8)
            async with background(*members):
                await asyncio.sleep(2 + HEARTBEAT_SECONDS)
                busy = await share_of_a_core(
                    run.daemons["trainer"], (ROUNDS - 1) * HEARTBEAT_SECONDS
                )
                alive = run.command("trainer", "nodes", "--home", "trainer").count(" alive ") - 1
    each = (busy - idle) / alive
    print(f"{alive} members: {busy:.1%} of a core, against {idle:.1%} with none; {each:.4%} each")


if __name__ == "__main__":
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    for each in map(int, sys.argv[1:] or (250, 500, 1000)):
        asyncio.run(measure(each))
