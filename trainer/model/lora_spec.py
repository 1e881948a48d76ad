"""What the learner needs to know of a LoRA run. No torch."""

from dataclasses import dataclass
from pathlib import Path

from node.protocol.run import Lora


@dataclass(frozen=True)
class LoraSpec:
    """The run's adapter, and the folder of its base in 16 bits. `quantised` has that in 4."""

    lora: Lora
    base: Path
    quantised: Path | None = None

    @property
    def published(self) -> Path:
        """The base that every policy has, and that the adapter learns on."""
        return self.quantised or self.base
