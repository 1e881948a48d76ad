"""Weights & Biases, in a child process: its threads and signal handlers stay out of the daemon."""

import os
from pathlib import Path
from typing import Any

from trainer.config import MetricsConfig


class Tracker:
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

    def log(self, figures: dict[str, Any]) -> None:
        self._run.log(figures)

    def finish(self) -> None:
        self._run.finish()
