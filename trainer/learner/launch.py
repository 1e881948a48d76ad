"""The ways into this package. Each imports torch only when it is called.

A command gives the first to `Child`, so only the child calls it.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.engines.choice import EngineChoice
from node.rewards.capabilities import Capabilities
from trainer.config import Config
from trainer.lora_spec import LoraSpec

if TYPE_CHECKING:
    from trainer.learner.memory import MemoryPlan
    from trainer.learner.offline import Sampler


def start_sampler(config: Config, engine: EngineChoice, capabilities: Capabilities) -> "Sampler":
    from trainer.learner.offline import Sampler

    return Sampler(config, engine, capabilities)


def load_tokenizer(model: str) -> Any:
    from trainer.learner.starting_model import tokenizer_of

    return tokenizer_of(model)


def plan_memory(config: Config, prompt: int) -> "MemoryPlan":
    """For one rank on this machine, from the model's config alone."""
    from node.model.download import find_model
    from trainer.learner.memory import Devices, MemoryPlan, Workload
    from trainer.learner.precision import choose_precision

    folder = find_model(config.model, with_weights=False)
    work = Workload(
        choose_precision(config.precision, folder), prompt, config.sampling.max_tokens or 1
    )
    evaluates = config.tasks.held_out > 0
    return MemoryPlan(folder, config, work, Devices.here(), EngineChoice(), evaluates)


def follow_rank0() -> None:
    from trainer.learner.rank0 import follow

    follow()


def export_saved_state(
    folder: Path, description: Path, target: Path, lora_spec: LoraSpec | None, merged: bool
) -> None:
    from trainer.learner import saved_state

    saved_state.export_saved_state(folder, description, target, lora_spec, merged)


def export_policy(
    policy: Path, description: Path, target: Path, lora_spec: LoraSpec, merged: bool
) -> None:
    from trainer.learner.adapter_files import export_adapted

    export_adapted(policy, description, lora_spec, target, merged)
