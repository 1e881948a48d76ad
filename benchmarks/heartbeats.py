"""The share of a core that a trainer spends on 250, 500 and 1,000 members.

    .venv/bin/python benchmarks/heartbeats.py [MEMBERS...]

Each member has its own key and TLS connections, straight to the trainer, with no relay. It beats
every 15 s and always has a request for work open: half ask for leases, and half for jobs. Five
times a second the owner gives a command that changes nothing, which stands for the events of a busy
run. The run is paused, so that every request is held. All members are admitted in one round, and
the next two are measured. The peer is the same trainer with the same commands and no members.
"""

import asyncio
import itertools
import resource
import sys
from pathlib import Path

import psutil
import smoke
from loopback import open_run

from node.net.client import open_client
from node.net.peers import Peer
from node.net.uploads import Uploads
from node.protocol.envelope import Key, kind_of
from node.protocol.fields import MiB, encode
from node.protocol.peer import Hardware, Role
from node.protocol.pool import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    JobRequest,
    LeaseRequest,
    MemberStatus,
    Message,
    Refusal,
    open_message,
)
from node.protocol.version import PROTOCOL
from node.runtime.concurrency import background
from trainer.cli.control import ask_trainer

ROLES: tuple[Role, ...] = ("inference", "validator")
ROUNDS = 3
ROUND_SECONDS = smoke.pick(HEARTBEAT_SECONDS, 1.0)


async def share_of_a_core(trainer: psutil.Process, seconds: float) -> float:
    before = sum(trainer.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return (sum(trainer.cpu_times()[:2]) - before) / seconds


async def keep_commanding(home: Path) -> None:
    while True:
        await asyncio.to_thread(ask_trainer, home, "pause")
        await asyncio.sleep(0.2)


async def member(owner: Peer, run_id: str, role: Role, delay: float) -> None:
    key = Key()
    sequence = itertools.count()

    async def rpc(body) -> list[str]:
        message = encode(Message((key.sign(body, run_id).raw,)))
        reply = await client.request(owner, f"runs/{run_id}/calls", MiB, message, HEARTBEAT_SECONDS)
        assert reply
        return [kind_of(each) for each in open_message(reply).records]

    async def beat() -> None:
        body = Heartbeat(
            next(sequence), role, (role,), ("number",), Hardware(1, 1), "", {}, PROTOCOL
        )
        assert MemberStatus.KIND in await rpc(body)

    async def keep_asking() -> None:
        while True:
            number = next(sequence)
            request = LeaseRequest(number, {}, 8) if role == "inference" else JobRequest(number)
            assert Refusal.KIND not in await rpc(request)

    await asyncio.sleep(delay)
    async with open_client(key, Uploads(None)) as client:
        await beat()
        async with background(keep_asking()):
            while True:
                await asyncio.sleep(ROUND_SECONDS)
                await beat()


async def measure(count: int) -> None:
    with open_run() as (run, ready):
        owner = await run.find_trainer()
        trainer = run.daemons["trainer"]
        members = (
            member(owner, ready["run"], ROLES[n % 2], n / count * ROUND_SECONDS)
            for n in range(count)
        )
        async with background(keep_commanding(run.folder / "trainer")):
            idle = await share_of_a_core(trainer, smoke.pick(8, 1))
            async with background(*members):
                await asyncio.sleep(2 + ROUND_SECONDS)
                busy = await share_of_a_core(trainer, (ROUNDS - 1) * ROUND_SECONDS)
                alive = run.command("trainer", "nodes", "--home", "trainer").count(" alive ") - 1
    each = (busy - idle) / alive
    print(f"{alive} members: {busy:.1%} of a core, against {idle:.1%} with none; {each:.4%} each")


if __name__ == "__main__":
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    counts = [int(each) for each in sys.argv[1:]] or smoke.pick([250, 500, 1000], [4])
    for each in counts:
        asyncio.run(measure(each))
