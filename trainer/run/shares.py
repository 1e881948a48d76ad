"""How the learner's device is divided. No torch, since the daemon reads it."""

from dataclasses import dataclass

from node.engines.choice import EngineChoice


@dataclass(frozen=True)
class MemoryShares:
    """The limits of two compute processes. `spare` bytes are left for local workers."""

    validator: EngineChoice
    evaluation: EngineChoice
    spare: int
    is_on_gpu: bool
