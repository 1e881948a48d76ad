"""A tiny run's pace beside selfish peers, as a share of its pace alone. The target is 0.8.

    .venv/bin/python benchmarks/selfish_peers.py [SECONDS]

One run, with one real worker, is measured for SECONDS (60) in each of four phases: alone, beside a
deaf relay, alone again, and beside 200 keys that call themselves workers and only send heartbeats.
The deaf relay is a real one that holds every RPC and every poll for the head, and answers none.
It keeps no checkpoints, since rebuilding them would take the run's own cores on this one machine.
"""

import asyncio
import itertools
import json
import sys
import time
from contextlib import asynccontextmanager, suppress

import smoke
from loopback import LoopbackRun, open_run

from node.cli.app import main as node_main
from node.errors import Unavailable
from node.net.client import open_client
from node.net.peers import Peer
from node.net.rpc_queue import RpcQueue
from node.net.uploads import Uploads
from node.protocol.envelope import Key
from node.protocol.fields import MiB, encode
from node.protocol.peer import Hardware
from node.protocol.pool import HEARTBEAT_SECONDS, Heartbeat, Message
from node.protocol.version import PROTOCOL
from node.runtime.concurrency import background
from node.transfer.checkpoints import Checkpoints
from node.transfer.serve import PieceServer

SILENT_KEYS = smoke.pick(200, 4)
ROUND_SECONDS = smoke.pick(HEARTBEAT_SECONDS, 1.0)


def be_a_deaf_relay() -> None:
    look_up = PieceServer.look_up

    async def hold(what: str) -> None:
        print(f"holding {what}", file=sys.stderr, flush=True)
        await asyncio.Event().wait()

    async def keep_nothing(_: Checkpoints) -> None:
        await asyncio.Event().wait()

    @asynccontextmanager
    async def look_up_but_the_head(server: PieceServer, target: str, key: str, address: str):
        if target.startswith("head"):
            await hold("a poll")
        async with look_up(server, target, key, address) as answer:
            yield answer

    RpcQueue.call = lambda *_: hold("an RPC")
    Checkpoints.keep_up = keep_nothing
    PieceServer.look_up = look_up_but_the_head
    node_main()


def steps(run: LoopbackRun) -> int:
    lines = (run.folder / "trainer.out").read_text().split("\n")[:-1]
    return sum(json.loads(line).get("event") == "step" for line in lines)


async def pace(run: LoopbackRun, seconds: float) -> float:
    before = steps(run)
    await asyncio.sleep(seconds)
    return (steps(run) - before) / seconds


async def stay_silent(trainer: Peer, run_id: str, number: int) -> None:
    await asyncio.sleep(number / SILENT_KEYS * ROUND_SECONDS)
    key = Key()
    async with open_client(key, Uploads(None)) as client:
        for turn in itertools.count():
            body = Heartbeat(
                turn,
                str(number),
                ("inference",),
                ("number",),
                Hardware(1, 1),
                "",
                protocol=PROTOCOL,
            )
            beat = key.sign(body, run_id)
            with suppress(Unavailable):
                message = encode(Message((beat.raw,)))
                await client.request(trainer, f"runs/{run_id}/calls", MiB, message)
            await asyncio.sleep(ROUND_SECONDS)


async def until(condition, what: str) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"{what} within 5 minutes")
        await asyncio.sleep(0.2)


async def main(seconds: float) -> None:
    with open_run() as (run, ready):
        run.start("worker", "node", "--role", "inference")
        await until(lambda: steps(run) >= 10, "the run did not take 10 steps")
        trainer = await run.find_trainer()
        first = await pace(run, seconds)

        run.start("deaf", "selfish_peers", "--role", "relay")
        log = run.folder / "deaf.log"
        await until(lambda: "holding" in log.read_text(), "nobody asked the relay")
        beside_deaf = await pace(run, seconds)
        rpcs = log.read_text().count("holding an RPC")
        polls = log.read_text().count("holding a poll")
        run.daemons["deaf"].kill()
        second = await pace(run, seconds)

        async with background(*(stay_silent(trainer, ready["run"], n) for n in range(SILENT_KEYS))):
            await asyncio.sleep(ROUND_SECONDS)
            beside_silent = await pace(run, seconds)
    alone = (first + second) / 2
    print(f"alone: {first:.2f} steps a second, and later {second:.2f}")
    for company, rate in [
        (f"a deaf relay, which held {rpcs} RPCs and {polls} polls", beside_deaf),
        (f"{SILENT_KEYS} silent keys", beside_silent),
    ]:
        print(f"beside {company}: {rate:.2f} steps a second, {rate / alone:.2f} of the pace alone")


if __name__ == "__main__":
    if sys.argv[1:2] == ["start"]:
        be_a_deaf_relay()
    else:
        asyncio.run(main(float(sys.argv[1]) if sys.argv[1:] else smoke.pick(60, 3)))
