"""`intellect-sim run`: a bootstrap, a trainer and the scenario's nodes, on loopback."""

import asyncio
import math
import os
import random
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from node.concurrency import background
from node.files import write_atomically
from node.status import read_status
from sim.confessions import take_confessions
from sim.display import Display
from sim.processes import Daemon, Processes, memory_in_use, open_processes
from sim.progress import Progress
from sim.scenario import Scenario

_WATCH_SECONDS = 0.5
_MEMORY_SECONDS = 2.0


async def simulate(progress: Progress, folder: Path, display: Display) -> None:
    scenario = progress.scenario
    plugins = [f"--plugin={each}" for each in scenario.plugins]
    config = folder / "simulated-run.toml"
    table = _without_none(msgspec.to_builtins(scenario.config))
    write_atomically(config, tomli_w.dumps(table).encode())
    # More threads than cores would spend their time waiting for each other.
    busy = 2 + sum(spec.role != "relay" for spec in scenario.nodes)
    try:
        async with (
            open_processes(folder, max(1, (os.cpu_count() or 1) // busy)) as processes,
            background(_watch(processes, progress, display), _weigh(progress)),
        ):
            bootstrap = await processes.start("bootstrap", "bootstrap", "start")
            joining = ("--bootstrap", (await bootstrap.read())["address"])
            code = ["--allow-code"] * any(spec.allow_code for spec in scenario.nodes)
            command = ("trainer", "start", str(config), *code, *joining, *plugins)
            start = partial(processes.start, "trainer", *command)
            trainer = await start("--fresh", ranks=scenario.ranks)
            for spec in scenario.nodes:
                options = ("--role", spec.role, "--name", spec.name, *joining, *plugins)
                options += ("--allow-code",) * spec.allow_code
                await processes.start(
                    spec.name, "node", "start", *options, compute=scenario.compute_of(spec)
                )

            ready = await trainer.read()
            progress.run = ready["run"]
            display.show(ready | {"address": joining[1]})
            for step, delay in _crashes(scenario):
                await _follow(trainer, progress, display, until=step)
                with suppress(TimeoutError):
                    await asyncio.wait_for(_follow(trainer, progress, display), delay)
                if progress.ending:
                    break
                await trainer.crash()
                trainer = await start()
                resumed = {"event": "resumed", "step": (await trainer.read())["step"]}
                progress.note(resumed)
                display.show(resumed)
            await _follow(trainer, progress, display)
            if await trainer.process.wait():
                raise trainer.failure()
    finally:
        for spec in scenario.nodes:
            progress.confessions[spec.name] = take_confessions(folder / "homes" / spec.name)
        if progress.run:  # Gigabytes of checkpoints, which nobody will ask for again.
            for store in folder.glob(f"homes/*/runs/{progress.run}"):
                shutil.rmtree(store, ignore_errors=True)


def _crashes(scenario: Scenario) -> list[tuple[int, float]]:
    """After which step to kill the trainer, and how many seconds later, to hit any phase."""
    rng, steps = random.Random(scenario.config.seed), max(1, scenario.config.steps * 3 // 4)
    return sorted((rng.randint(1, steps), rng.random()) for _ in range(scenario.crashes))


async def _follow(
    trainer: Daemon, progress: Progress, display: Display, until: float = math.inf
) -> None:
    while not progress.ending and len(progress.steps) < until:
        event = await trainer.read()
        progress.note(event)
        display.show(event)


async def _watch(processes: Processes, progress: Progress, display: Display) -> None:
    """Keep the display current, and give up if the run can no longer end."""
    while True:
        for spec in progress.scenario.nodes:
            if daemon := processes.daemons.get(spec.name):
                if status := read_status(daemon.home):
                    progress.statuses[spec.name] = status
                if daemon.process.returncode and spec.behaviour == "honest":
                    raise daemon.failure()
        display.refresh()
        await asyncio.sleep(_WATCH_SECONDS)


async def _weigh(progress: Progress) -> None:
    while True:
        progress.peak_memory = max(progress.peak_memory, await asyncio.to_thread(memory_in_use))
        await asyncio.sleep(_MEMORY_SECONDS)


def _without_none(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_none(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }
