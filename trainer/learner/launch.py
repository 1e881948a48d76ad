"""The ways into this package. Each imports torch only when it is called.

A daemon gives the first two to `Child`, so only the child calls them.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.engines.choice import EngineChoice
from node.rewards.abilities import Abilities
from trainer.config import Config

if TYPE_CHECKING:
    from trainer.learner.offline import Sampler
    from trainer.learner.rank0 import Rank0


def start_rank0(config: Config, abilities: Abilities) -> "Rank0":
    from trainer.learner.rank0 import Rank0

    return Rank0(config, abilities)


def start_sampler(config: Config, engine: EngineChoice, abilities: Abilities) -> "Sampler":
    from trainer.learner.offline import Sampler

    return Sampler(config, engine, abilities)


def load_tokenizer(model: str) -> Any:
    from trainer.learner.starting_model import tokenizer_of

    return tokenizer_of(model)


def follow_rank0() -> None:
    from trainer.learner.rank0 import follow

    follow()


def export_saved_state(folder: Path, description: Path, target: Path) -> None:
    from trainer.learner.saved_state import export_state

    export_state(folder, description, target)
