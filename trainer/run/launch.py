"""The ways into the files here that need torch. Each imports it only when it is called.

A daemon or a command gives the first two to `Child`, so only the child calls them.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from node.engines.choice import EngineChoice
from node.rewards.capabilities import Capabilities
from trainer.config import Config

if TYPE_CHECKING:
    from trainer.learner.rank0 import Rank0
    from trainer.run.memory import MemoryPlan
    from trainer.run.offline import Sampler
    from trainer.run.preparer import Preparer


@dataclass(frozen=True)
class ModelProcess:
    """The trainer's child. Its two parts share only the seconds that torch takes to import."""

    preparer: "Preparer"
    learner: "Rank0"


def start_model_process(capabilities: Capabilities, seed: int) -> ModelProcess:
    from trainer.learner.rank0 import Rank0
    from trainer.run.preparer import Preparer

    return ModelProcess(Preparer(capabilities, seed), Rank0())


def start_sampler(config: Config, engine: EngineChoice, capabilities: Capabilities) -> "Sampler":
    from trainer.run.offline import Sampler

    return Sampler(config, engine, capabilities)


def load_tokenizer(model: str) -> Any:
    from trainer.model.starting_model import tokenizer_of

    return tokenizer_of(model)


def plan_memory(config: Config, prompt: int) -> "MemoryPlan":
    """For one rank on this machine, from the model's config alone."""
    from node.model.download import find_model
    from trainer.model.precision import choose_precision
    from trainer.run.memory import Devices, MemoryPlan, Workload

    folder = find_model(config.model, with_weights=False)
    work = Workload(
        choose_precision(config.precision, folder), prompt, config.sampling.max_tokens or 1
    )
    evaluates = config.tasks.held_out > 0
    return MemoryPlan(folder, config, work, Devices.here(), EngineChoice(), evaluates)
