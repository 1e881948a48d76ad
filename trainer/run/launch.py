"""The ways into the files here that need torch. Each imports it only when it is called.

A daemon or a command gives the first two to `Child`, so only the child calls them.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.compute.launch import Compute, start_compute
from node.engines.choice import EngineChoice
from node.protocol.run import Recipe
from node.rewards.capabilities import Capabilities
from trainer.config import Config
from trainer.model.lora_spec import LoraSpec
from trainer.run.engines import Engines

if TYPE_CHECKING:
    from trainer.run.offline import Sampler


class ModelProcess:
    """The trainer's child. It prepares the run, and then does every job on its device."""

    compute: Compute

    def __init__(self, capabilities: Capabilities, seed: int) -> None:
        from trainer.learner.rank0 import Rank0
        from trainer.run.preparer import Preparer

        self.preparer = Preparer(capabilities, seed)
        self.learner = Rank0()
        self._capabilities = capabilities

    def start(
        self,
        config: Config,
        description: Path,
        recipe: Recipe,
        engines: Engines,
        lora_spec: LoraSpec | None,
        saved: Path | None,
    ) -> None:
        """Start the learner, and beside it the jobs that a volunteer's child does."""
        host = None
        if engines.is_with_learner:
            self.compute = start_compute(recipe, engines.main, self._capabilities)
            host = self.compute.policy
        self.learner.start(config, description, recipe.sampling, lora_spec, saved, host)


def start_sampler(config: Config, engine: EngineChoice, capabilities: Capabilities) -> "Sampler":
    from trainer.run.offline import Sampler

    return Sampler(config, engine, capabilities)


def load_tokenizer(model: str) -> Any:
    from trainer.model.starting_model import tokenizer_of

    return tokenizer_of(model)
