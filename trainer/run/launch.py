"""What the daemon gives to `Child`. Only the child calls it, so only the child imports torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from node.engines.choice import EngineChoice
from node.rewards.capabilities import Capabilities

if TYPE_CHECKING:
    from trainer.learner.rank0 import Rank0
    from trainer.run.preparer import Preparer


@dataclass(frozen=True)
class ModelProcess:
    """The trainer's child. Its two parts share only the seconds that torch takes to import."""

    preparer: "Preparer"
    learner: "Rank0"


@dataclass(frozen=True)
class MemoryShares:
    """How the learner's device is divided. `spare` bytes are left for local workers."""

    validator: EngineChoice
    evaluation: EngineChoice
    spare: int
    is_on_gpu: bool


def start_model_process(capabilities: Capabilities, seed: int) -> ModelProcess:
    from trainer.learner.rank0 import Rank0
    from trainer.run.preparer import Preparer

    return ModelProcess(Preparer(capabilities, seed), Rank0())
