"""`intellect-sim run`: a bootstrap, a trainer and the scenario's nodes, on loopback."""

import asyncio
import math
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from node.runtime.concurrency import background
from node.runtime.files import write_atomically
from node.runtime.status import read_status
from sim.cheats.confessions import take_confessions
from sim.scenarios.loading import Scenario
from sim.swarm.display import Display
from sim.swarm.processes import Processes, memory_in_use, open_processes
from sim.swarm.progress import RunProgress
from sim.swarm.stage import Stage

_WATCH_SECONDS = 0.5
_MEMORY_SECONDS = 2.0


async def simulate(progress: RunProgress, folder: Path, display: Display) -> None:
    scenario = progress.scenario
    config = folder / "simulated-run.toml"
    table = _without_none(msgspec.to_builtins(scenario.config))
    write_atomically(config, tomli_w.dumps(table).encode())
    # More threads than cores would spend their time waiting for each other.
    busy = 2 + sum(spec.role != "relay" for spec in scenario.nodes)
    try:
        async with open_processes(folder, max(1, (os.cpu_count() or 1) // busy)) as processes:
            stage = Stage(progress, processes, config)
            async with background(_watch(processes, stage, progress, display), _weigh(progress)):
                await _direct(stage, progress, display)
    finally:
        for spec in scenario.nodes:
            progress.confessions[spec.name] = take_confessions(folder / "homes" / spec.name)
        if progress.run:  # Gigabytes of checkpoints, which nobody will ask for again.
            for store in folder.glob(f"homes/*/runs/{progress.run}"):
                shutil.rmtree(store, ignore_errors=True)


async def _direct(stage: Stage, progress: RunProgress, display: Display) -> None:
    async def follow(until: float = math.inf) -> None:
        while not progress.ending and len(progress.steps) < until:
            event = await trainer.read()
            progress.note(event)
            display.show(event)
            for deed in await asyncio.shield(stage.reach(len(progress.steps))):
                display.show({"event": "staged", "what": deed})

    await stage.start_bootstraps()
    trainer = await stage.start_trainer("--fresh")
    await stage.reach(0)
    ready = await trainer.read()
    progress.run = ready["run"]
    progress.dashboard = ready["dashboard"]
    display.show(ready | {"address": stage.bootstraps["bootstrap"]})
    for step, delay in _crashes(progress.scenario):
        await follow(until=step)
        with suppress(TimeoutError):
            async with asyncio.timeout(delay):
                await follow()
        if progress.ending:
            break
        await trainer.crash()
        trainer = await stage.start_trainer()
        resumed = {"event": "resumed", "step": (await trainer.read())["step"]}
        progress.note(resumed)
        display.show(resumed)
    await follow()
    # A run that has no signal left ends with an error, and the report says so.
    if await trainer.process.wait() and len(progress.steps) >= progress.scenario.config.steps:
        raise trainer.failure()


def _crashes(scenario: Scenario) -> list[tuple[int, float]]:
    """After which step to kill the trainer, and how many seconds later, to hit any phase."""
    rng = random.Random(scenario.config.seed)
    steps = max(1, scenario.config.steps * 3 // 4)
    return sorted((rng.randint(1, steps), rng.random()) for _ in range(scenario.crashes))


async def _watch(
    processes: Processes, stage: Stage, progress: RunProgress, display: Display
) -> None:
    """Keep the display current, and give up if the run can no longer end."""
    while True:
        for spec in progress.scenario.nodes:
            if daemon := processes.daemons.get(spec.name):
                if status := read_status(daemon.home):
                    progress.statuses[spec.name] = status
                expected = spec.behaviour != "honest" or spec.name in stage.down
                if daemon.process.returncode and not expected:
                    raise daemon.failure()
        display.refresh()
        await asyncio.sleep(_WATCH_SECONDS)


async def _weigh(progress: RunProgress) -> None:
    while True:
        progress.peak_memory = max(progress.peak_memory, await asyncio.to_thread(memory_in_use))
        await asyncio.sleep(_MEMORY_SECONDS)


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(each) for key, each in value.items() if each is not None}
    return list(map(_without_none, value)) if isinstance(value, list | tuple) else value
