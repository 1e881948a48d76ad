"""Weights & Biases, in a child process: its threads and signal handlers stay out of the daemon."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from node.runtime.child import Child, ChildFailed
from node.runtime.concurrency import background
from trainer.config import MetricsConfig
from trainer.metrics.events import Track

log = logging.getLogger(__name__)


class Tracker:
    """A run of W&B, as the child holds it."""

    def __init__(self, rules: MetricsConfig, name: str, run_id: str, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # The log is by policy step, but not W&B's own step, which could not go back on a resume.
        self._run = wandb.init(
            project=rules.wandb_project,
            name=name,
            id=run_id[:16],
            resume="allow" if rules.wandb == "online" else None,
            mode="online" if rules.wandb == "online" else "offline",
            dir=folder,
            settings=wandb.Settings(silent=True, console="off", x_disable_stats=True),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, metrics: dict[str, Any]) -> None:
        self._run.log(metrics)

    def finish(self) -> None:
        self._run.finish()


@asynccontextmanager
async def open_tracking(
    rules: MetricsConfig, name: str, run_id: str, folder: Path
) -> AsyncIterator[Track]:
    """Metrics go to W&B from a queue, so that neither its delay nor its failure stops the run."""
    if rules.wandb == "off":
        yield lambda _: None
        return
    queue: asyncio.Queue[dict[str, float]] = asyncio.Queue()

    async def send() -> None:
        while True:
            try:
                await asyncio.to_thread(child.remote.log, await queue.get())
            except ChildFailed as error:
                log.warning("cannot log to W&B: %s", error)
            queue.task_done()

    with Child(Tracker, rules, name, run_id, folder, timeout=60) as child:
        async with background(send()):
            yield queue.put_nowait
            with suppress(ChildFailed, TimeoutError):
                async with asyncio.timeout(60):
                    await queue.join()
                await asyncio.to_thread(child.remote.finish)
