"""How a run is set up to fit one device. No torch, since commands tell of it."""

from dataclasses import dataclass

#: Of the adapter that is advised for a model that is too large to train whole.
PROPOSED_RANK = 16


@dataclass(frozen=True)
class Setup:
    """A step's sizes, and what is done to save memory. `memory` is the estimate of that."""

    groups: int = 8
    group_size: int = 8
    max_tokens: int = 1024
    checkpoints_activations: bool = False
    has_lora: bool = False
    in_int4: bool = False
    memory: int = 0

    def __str__(self) -> str:
        way = f"LoRA of rank {PROPOSED_RANK}" if self.has_lora else "the whole model"
        if self.in_int4:
            way += " on a 4-bit base"
        return (
            f"{way}, with {self.groups} groups of {self.group_size} answers of up to "
            f"{self.max_tokens} tokens, in about {self.memory / 1e9:.1f} GB"
        )


@dataclass(frozen=True)
class Advice:
    """What a device can train: a model's `setup`, or else the `largest` model that has one."""

    device: str
    setup: Setup | None
    largest: tuple[str, Setup] | None = None

    def instead(self) -> str:
        if not self.largest:
            return "not even a model of 135M parameters would fit"
        name, setup = self.largest
        return f"the largest well-known model that fits is {name}: {setup}"
