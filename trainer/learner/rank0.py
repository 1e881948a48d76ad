"""Rank 0 of the learner, which the daemon calls. The other ranks repeat each call that it gets."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from node.compute.policy import LoadedPolicy
from node.errors import UserError
from node.model.gradient import Gradient, Vector
from node.proof.rollouts import Group
from node.protocol.gradients import WeightedSample
from node.protocol.run import Sampling
from node.runtime.child import STOP_SIGNALS
from node.runtime.folders import updating
from node.runtime.watchdog import patiently
from trainer.config import Config
from trainer.learner.learner import Learner
from trainer.learner.ranks import Ranks
from trainer.learner.updates import Update
from trainer.model.adapter_files import export_adapted
from trainer.model.lora_spec import LoraSpec


class Rank0:
    """Leads the ranks. It joins them at once, or they would give up during a long download."""

    _learner: Learner

    def __init__(self) -> None:
        self._ranks = Ranks()

    def start(
        self,
        config: Config,
        description: Path,
        sampling: Sampling,
        lora_spec: LoraSpec | None = None,
        saved: Path | None = None,
        host: LoadedPolicy | None = None,
    ) -> None:
        """Load the config's model on every rank, and then the `saved` state, if there is one."""
        with self._ranks.together():
            self._ranks.share((config, description, sampling, lora_spec))
            self._learner = Learner(config, description, self._ranks, sampling, lora_spec, host)
        if saved:
            self._on_all_ranks("restore", saved)

    def step(self, batch: Sequence[Group], folder: Path) -> dict[str, float]:
        """Train, and begin to write the new policy to `folder`."""
        metrics: dict[str, float] = self._on_all_ranks("train", batch)
        self.publish(folder)
        return metrics

    def add(self, samples: Sequence[WeightedSample], update: int) -> float:
        return cast(float, self._on_all_ranks("add", samples, update))

    def take(self) -> Gradient:
        return cast(Gradient, self._on_all_ranks("take"))

    def apply(self, update: Update, gradient: Gradient) -> dict[str, float]:
        return cast(dict[str, float], self._on_all_ranks("apply", update, gradient))

    def vector(self) -> Vector:
        return cast(Vector, self._on_all_ranks("vector"))

    def reference(self) -> Vector | None:
        return self._learner.reference()

    def publish(self, folder: Path) -> None:
        self._on_all_ranks("publish", folder)

    def save(self, folder: Path) -> None:
        self._on_all_ranks("save", folder)

    @patiently()
    def export(self, policy: Path, description: Path, lora_spec: LoraSpec, results: Path) -> None:
        """Write a LoRA run's last policy, as an adapter and as a merged model."""
        for name, merged in (("adapter", False), ("model", True)):
            with updating(results / name) as draft:
                export_adapted(policy, description, lora_spec, draft, merged)

    def _on_all_ranks(self, method: str, *arguments: object) -> Any:
        with self._ranks.together():
            self._ranks.share((method, arguments))
            return getattr(self._learner, method)(*arguments)


def follow() -> None:
    """What every rank but the first does, until the first has gone."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Rank 0 needs this one in order to save.
    ranks = Ranks()
    config, description, sampling, lora_spec = _from_rank0(ranks)
    learner = Learner(config, description, ranks, sampling, lora_spec)
    while True:
        method, arguments = _from_rank0(ranks)
        with suppress(UserError):  # Rank 0 has the same one, and tells of it.
            getattr(learner, method)(*arguments)


def _from_rank0(ranks: Ranks) -> Any:
    try:
        return ranks.share()
    except RuntimeError:  # The connection has closed.
        os._exit(0)
