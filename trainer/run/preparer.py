"""The parts of preparing a run that read the model or run the owner's code. It runs in a child."""

import os
from datetime import datetime
from pathlib import Path

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from node.engines.choice import EngineChoice
from node.model.devices import best_device
from node.model.lora import plan_lora, targets_of
from node.model.memory.needs import run_memory
from node.model.precision import choose_precision
from node.protocol.episodes import EPISODE_VERSION
from node.protocol.epochs import Epochs
from node.protocol.fields import Digest, digest_of
from node.protocol.run import GRADER_VERSION, Lora, Recipe, RunMemory, has_versions
from node.rewards.capabilities import Capabilities
from node.runtime.portable import make_portable
from node.runtime.watchdog import patiently
from trainer.config import Config, LoraConfig
from trainer.learner.saved_state import export_saved_state
from trainer.model.adapter_files import export_adapted, write_stand_in
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import rewrite
from trainer.model.quantising import int4_config, write_int4
from trainer.model.starting_model import StartingModel
from trainer.run.engines import Engines
from trainer.run.memory import MemoryPlan, Workload, devices_here
from trainer.tasks.origin import SourceContents, contents_of_sources, hash_validation
from trainer.tasks.prepare import prepare_tasks
from trainer.tasks.prepared import Tasks
from trainer.tasks.sources import load_problems


class Preparer:
    """Derives a run from its config, and writes the folders that it starts from. It trains nothing.

    `seed` makes the model `tiny`.
    """

    def __init__(self, capabilities: Capabilities, seed: int) -> None:
        self._capabilities = capabilities
        self._seed = seed
        self._models: dict[str, StartingModel] = {}

    @patiently()  # It downloads, for hours if the model is large.
    def identify_model(self, name: str, cache: Path) -> tuple[str, dict[str, Digest]]:
        """A model's name with any revision, and the hash of each of its files."""
        model = self._model(name)
        return model.pinned_name, model.hashes(cache)

    @patiently()
    def identify_sources(self, config: Config) -> tuple[list[SourceContents], str]:
        """What the sources of tasks stand for, and what the validation set does."""
        capabilities = self._capabilities
        return contents_of_sources(config, capabilities), hash_validation(config, capabilities)

    @patiently()
    def derive(
        self, config: Config, description: Path, pages: Path, began: datetime
    ) -> tuple[Recipe, Tasks]:
        """Write the two folders. All that is wrong with the tasks shows by the end of this.

        A chat template that prints the date takes that on which the run `began`.
        """
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        by_owner = config.tasks.graded_by != "worker"
        sets = [
            load_problems(source, config.seed, self._capabilities, by_owner)
            for source in config.tasks.sources
        ]
        starting = self._model(config.model).with_chat_template(config.chat_template)
        lora = config.lora and _plan_lora(config.lora, starting)
        chat = starting.chat(began)
        tasks = prepare_tasks(config, sets, chat, starting.context, self._capabilities, pages)
        has_episodes = any(each.has_environment for each in tasks.sources)
        is_versioned = any(has_versions(each.reward) for each in tasks.sources)
        model = starting.describe(description)
        if config.quantization:
            published = digest_of(int4_config(description))
            model = replace(model, config=published, quantization=config.quantization)
        recipe = Recipe(
            model=model,
            precision=choose_precision(config.precision, starting.place),
            sampling=tasks.sampling,
            sources=tasks.sources,
            longest_prompt=tasks.longest_prompt,
            targets=tasks.targets,
            grader_version=GRADER_VERSION if is_versioned else UNSET,
            downweights_tasks=True if config.training.no_signal_weight < 1 else UNSET,
            lora=lora or UNSET,
            owner_grades=True if tasks.answers and has_episodes else UNSET,
            episode_version=EPISODE_VERSION if has_episodes else UNSET,
            epochs=_epochs_of(config),
        )
        return recipe, tasks

    def kind_of_device(self, name: str) -> str:
        """Such as cpu, cuda or mps, for what the user gave to --device."""
        return best_device(name).type

    def node_memory(self, description: Path, recipe: Recipe) -> RunMemory:
        return run_memory(description, recipe)

    def share_memory(
        self,
        config: Config,
        recipe: Recipe,
        engine: EngineChoice,
        evaluates: bool,
        has_run: bool,
        local: int,
    ) -> tuple[Engines, int]:
        """The trainer's engines, and the tokens of a pass. Refuses a run that cannot fit."""
        folder = self._model(config.model).folder
        work = Workload.of(recipe)
        plan = MemoryPlan(folder, config, work, devices_here(), engine, evaluates, local)
        plan.check(has_run)
        return plan.engines(), plan.pass_tokens()

    def write_model(self, name: str, description: Path, folder: Path) -> None:
        """Write a model as a policy of plain weights."""
        rewrite(self._model(name).folder, description, folder)

    def write_base(self, name: str, description: Path, lora_spec: LoraSpec) -> None:
        """Write what is missing of a LoRA run's base, which an exported adapter may name."""
        if not lora_spec.base.exists():
            self.write_model(name, description, lora_spec.base)
            make_portable(lora_spec.base)
        if lora_spec.quantised and not lora_spec.quantised.exists():
            write_int4(lora_spec.base, description, lora_spec.quantised)

    def write_adapter(
        self, policy: Path, description: Path, lora_spec: LoraSpec, folder: Path
    ) -> None:
        export_adapted(policy, description, lora_spec, folder, merged=False)

    def write_stand_in(self, lora_spec: LoraSpec, folder: Path) -> None:
        write_stand_in(lora_spec, folder)

    @patiently()
    def write_saved_state(
        self, state: Path, description: Path, folder: Path, lora_spec: LoraSpec | None
    ) -> None:
        """Write another run's saved weights as one model."""
        export_saved_state(state, description, folder, lora_spec, merged=True)

    def _model(self, name: str) -> StartingModel:
        if name not in self._models:
            model = StartingModel(name, self._seed)
            self._models[name] = self._models[model.pinned_name] = model
        return self._models[name]


def _plan_lora(config: LoraConfig, starting: StartingModel) -> Lora:
    if config.adapter:
        config = replace(config, targets=targets_of(Path(config.adapter), starting.outline))
    return plan_lora(config, starting.outline, starting.hub_name)


def _epochs_of(config: Config) -> Epochs | UnsetType:
    if config.task_order == "random":
        return UNSET
    seed = config.seed if config.task_order == "shuffled" else None
    return Epochs(config.training.groups_per_step, seed)
