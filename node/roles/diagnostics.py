"""What `runs` and `doctor` ask of the network."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from node.dht.runs import runs_on_offer
from node.errors import GaveUp, Refused, Unavailable, UserError
from node.network import open_network
from node.rewards.capabilities import Capabilities
from node.roles.choice import choose_roles
from node.roles.discovery import Wanted, find_swarm
from node.roles.joining import JoinCredentials
from node.roles.machine import machine_of
from node.runtime.status import Activity
from node.settings import Settings
from node.swarm import Swarm

_LINK_SECONDS = 5.0


async def list_runs(settings: Settings) -> list[dict[str, object]]:
    async with open_network(settings) as network:
        await network.enter(_give_up)
        return [
            {
                "run": run.digest,
                "name": run.body.name,
                "model": run.body.recipe.model.name if run.body.recipe else None,
                "state": head.state,
                "step": head.newest.step,
                "wanted": " ".join(head.wanted),
                "owner": run.signer,
            }
            for run, head in await runs_on_offer(network.dht, network.client)
        ]


async def check_against_run(
    settings: Settings,
    wanted: Wanted,
    credentials: JoinCredentials,
    capabilities: Capabilities,
    report: Callable[[str, bool, str], None],
) -> None:
    async with open_network(settings) as network:
        try:
            await network.join(_give_up)
            await network.nat.rendezvous.settled()
            found = network.nat.describe()
            report("line", True, found.line)
            report("network", True, found.reached)
            if found.advice:
                report("advice", True, found.advice)
            swarm = await find_swarm(network, wanted, credentials, _give_up)
        except (GaveUp, Refused, UserError) as error:
            report("run", False, str(error))
            return
        run = swarm.run
        async with network.serve(swarm, ()):
            if not await swarm.heads.first(10.0):
                report("run", False, f"no peer of {run.body.name} answers")
                return
            machine = machine_of(network, capabilities)
            head = swarm.heads.current
            roles, why = choose_roles(run.body, head.memory, machine, head.wanted)
            names = " and ".join(roles) or "no role"
            report("run", bool(roles), f"{run.body.name}: {names}; {why}")
            for source in run.body.sources:
                if lack := capabilities.lacks(source):
                    report("tasks", False, lack)
            try:
                report("link", True, await _time_link(swarm))
            except (Unavailable, Refused) as error:
                report("link", False, f"cannot download: {error}")


async def _time_link(swarm: Swarm) -> str:
    """How fast this node downloads, found by fetching the snapshot for a few seconds."""
    head = swarm.heads.current
    snapshot = await swarm.blobs.manifest(head.snapshot.manifest)
    newest = await swarm.blobs.manifest(head.newest.manifest)
    download = swarm.new_download(snapshot, "shards", swarm.store.begin(snapshot))
    done = 0

    def note(size: int, _: int) -> None:
        nonlocal done
        done = size

    started = time.monotonic()
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINK_SECONDS):
            await download.run(note)
    rate = done / (time.monotonic() - started)
    if not rate:
        raise Unavailable(f"no shard arrived in {_LINK_SECONDS:g} s")
    first = snapshot.body.size / rate
    step = newest.body.delta_size / rate
    return f"{8 * rate / 1e6:.0f} Mbit/s: {first:.0f} s for the first download, {step:.1f} s a step"


def _give_up(why: Activity) -> NoReturn:
    raise GaveUp(f"gave up {why.text}")
