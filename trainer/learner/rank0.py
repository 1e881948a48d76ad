"""Rank 0, the daemon's child. It prepares the run, and the other ranks repeat its calls."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from node.engines.choice import EngineChoice
from node.errors import UserError
from node.model.lora import plan_lora
from node.model.portable import make_portable
from node.proof.rollouts import Group
from node.protocol.episodes import EPISODE_VERSION
from node.protocol.fields import Digest
from node.protocol.run import GRADER_VERSION, Recipe, has_versions
from node.rewards.capabilities import Capabilities
from node.runtime.child import STOP_SIGNALS
from node.runtime.folders import updating
from node.runtime.watchdog import patiently
from trainer.config import Config
from trainer.learner.adapter_files import export_adapted
from trainer.learner.learner import Learner
from trainer.learner.memory import EVALUATION, VALIDATOR, Devices, MemoryPlan, Workload
from trainer.learner.policy_files import rewrite
from trainer.learner.precision import choose_precision
from trainer.learner.ranks import Ranks
from trainer.learner.saved_state import export_saved_state
from trainer.learner.starting_model import StartingModel
from trainer.lora_spec import LoraSpec
from trainer.tasks.origin import SourceContents, contents_of_sources
from trainer.tasks.prepare import prepare_tasks
from trainer.tasks.prepared import Tasks
from trainer.tasks.sources import load_problems


class Rank0:
    _learner: Learner

    def __init__(self, config: Config, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._config = config
        self._ranks = Ranks()
        self._models: dict[str, StartingModel] = {}

    def configure(self, config: Config) -> None:
        """In place of the one that it was made with. Call it before `start`."""
        self._config = config

    @patiently()  # It downloads, for hours if the model is large.
    def identify_model(self, name: str, cache: Path) -> tuple[str, dict[str, Digest]]:
        """Its name with any revision, and the hash of each of its files."""
        model = self._model(name)
        return model.pinned_name, model.hashes(cache)

    @patiently()
    def identify_sources(self) -> list[SourceContents]:
        return contents_of_sources(self._config, self._capabilities)

    @patiently()
    def prepare(self, description: Path, pages: Path, began: datetime) -> tuple[Recipe, Tasks]:
        """Writes the two folders. All that is wrong with the tasks shows by the end of this.

        A chat template that prints the date takes that on which the run `began`.
        """
        config = self._config
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        by_owner, sources = config.tasks.graded_by != "worker", config.tasks.sources
        sets = [load_problems(each, config.seed, self._capabilities, by_owner) for each in sources]
        starting = self._starting
        lora = config.lora and plan_lora(config.lora, starting.outline, starting.hub_name)
        chat = starting.chat(began)
        tasks = prepare_tasks(config, sets, chat, starting.context, self._capabilities, pages)
        plays = any(each.plays for each in tasks.sources)
        is_versioned = any(has_versions(each.reward) for each in tasks.sources)
        return Recipe(
            model=starting.describe(description),
            precision=choose_precision(config.precision, starting.place),
            sampling=tasks.sampling,
            sources=tasks.sources,
            longest_prompt=tasks.longest_prompt,
            targets=tasks.targets,
            grader_version=GRADER_VERSION if is_versioned else UNSET,
            downweights_tasks=config.training.no_signal_weight < 1 or UNSET,
            lora=lora or UNSET,
            owner_grades=(bool(tasks.answers) and plays) or UNSET,
            episode_version=EPISODE_VERSION if plays else UNSET,
        ), tasks

    def share_memory(
        self, recipe: Recipe, engine: EngineChoice, evaluates: bool, has_run: bool, lends: bool
    ) -> tuple[EngineChoice, EngineChoice, int, bool]:
        """Refuses a run that cannot fit. Returns the choices of its validator and evaluation.

        Then come the bytes that are left, which those two get unless it `lends` them to workers,
        and whether they are a GPU's.
        """
        devices, work = Devices.of(self._ranks), Workload.of(recipe)
        plan = MemoryPlan(self._starting.folder, self._config, work, devices, engine, evaluates)
        plan.check(has_run)
        validator, evaluation = (plan.choice_of(e, not lends) for e in (VALIDATOR, EVALUATION))
        return validator, evaluation, max(0, plan.spare()), devices.are_gpus

    def start(
        self,
        description: Path,
        saved: Path | None,
        recipe: Recipe,
        lora_spec: LoraSpec | None = None,
        model: str | None = None,
    ) -> None:
        """The precision is the run's, which `auto` on this machine need not be.

        The first weights are those of `model`, if that is another than the config's.
        """
        model = model or self._config.model
        self._config = config = replace(self._config, precision=recipe.precision, model=model)
        if config.generate_only:
            self._description = description
            return
        if lora_spec and not lora_spec.base.exists():
            rewrite(self._starting.folder, description, lora_spec.base)
            make_portable(lora_spec.base)  # An exported adapter may name it.
        with self._ranks.together():
            self._ranks.share(("start", (config, description, recipe.sampling, lora_spec)))
            self._learner = Learner(config, description, self._ranks, recipe.sampling, lora_spec)
        if saved:
            self._all("restore", saved)

    def step(self, batch: Sequence[Group], folder: Path) -> dict[str, float]:
        """Train, and begin to write the new policy to `folder`."""
        metrics: dict[str, float] = self._all("train", batch)
        self.publish(folder)
        return metrics

    def publish(self, folder: Path) -> None:
        if self._config.generate_only:
            rewrite(self._starting.folder, self._description, folder)
        else:
            self._all("publish", folder)

    def save(self, folder: Path) -> None:
        self._all("save", folder)

    @patiently()
    def export(self, policy: Path, description: Path, lora_spec: LoraSpec, results: Path) -> None:
        """A LoRA run's last policy, as an adapter and as a merged model."""
        for name, merged in (("adapter", False), ("model", True)):
            with updating(results / name) as draft:
                export_adapted(policy, description, lora_spec, draft, merged)

    @patiently()
    def export_state(
        self, state: Path, description: Path, target: Path, lora_spec: LoraSpec | None
    ) -> None:
        """Another run's, as one model."""
        export_saved_state(state, description, target, lora_spec, merged=True)

    @property
    def _starting(self) -> StartingModel:
        return self._model(self._config.model)

    def _model(self, name: str) -> StartingModel:
        if name not in self._models:
            model = StartingModel(name, self._config.seed)
            self._models[name] = self._models[model.pinned_name] = model
        return self._models[name]

    def _all(self, method: str, *arguments: object) -> Any:
        with self._ranks.together():
            self._ranks.share((method, arguments))
            return getattr(self._learner, method)(*arguments)


def follow() -> None:
    """What every rank but the first does, until the first has gone."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Rank 0 needs this one in order to save.
    ranks = Ranks()
    learner = None
    while True:
        try:
            method, arguments = ranks.share()
        except RuntimeError:  # The connection has closed.
            os._exit(0)
        if learner is None:
            learner = Learner(arguments[0], arguments[1], ranks, *arguments[2:])
        else:
            with suppress(UserError):  # Rank 0 has the same one, and tells of it.
                getattr(learner, method)(*arguments)
