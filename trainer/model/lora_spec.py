"""What the learner needs to know of a LoRA run. No torch."""

from dataclasses import dataclass
from pathlib import Path

from node.protocol.run import Lora


@dataclass(frozen=True)
class LoraSpec:
    """The run's adapter, and the folder of its base as that travels."""

    lora: Lora
    base: Path
