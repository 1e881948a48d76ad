"""LoRA: which layers get an adapter, and the weights that it starts from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from transformers import PreTrainedModel

from node.errors import UserError
from node.model.adapters import Adapter, Pair, widths_of
from node.model.loading import layers_of
from node.model.stored_adapter import StoredAdapter
from node.protocol.run import Lora


class LoraSettings(Protocol):
    """An adapter as its owner asks for it. `targets` may also be the word `all-linear`."""

    @property
    def rank(self) -> int: ...

    @property
    def alpha(self) -> float: ...

    @property
    def targets(self) -> Sequence[str]: ...


def plan_lora(config: LoraSettings, outline: PreTrainedModel, base_name: str = "") -> Lora:
    """The adapter that these settings give this model."""
    linears = _linears(outline)
    names = sorted({name.rpartition(".")[2] for name in linears})
    targets = names if config.targets == "all-linear" else sorted({*config.targets})
    for target in targets:
        if not any(_matches(name, [target]) for name in linears):
            raise UserError(
                f"lora.targets: this model's layers have no linear layer {target!r}; "
                f"they have {', '.join(names)}"
            )
    widths = sum(sum(each) for name, each in linears.items() if _matches(name, targets))
    return Lora(config.rank, config.alpha, tuple(targets), config.rank * widths, base_name)


def targets_of(folder: Path, outline: PreTrainedModel) -> tuple[str, ...]:
    """The kinds of layer that a stored adapter changes. It must change every one of each."""
    changed = {name.removesuffix(".weight") for name in StoredAdapter(folder, outline).weights}
    targets = tuple(sorted({name.rpartition(".")[2] for name in changed}))
    if not changed or changed != {name for name in _linears(outline) if _matches(name, targets)}:
        raise UserError(
            f"lora.adapter: {folder} does not have the same linear layers in every one of the "
            "model's layers; merge it into its base with PEFT, and train a new adapter on that"
        )
    return targets


def stored_adapter(folder: Path, model: PreTrainedModel, device: torch.device) -> Adapter:
    """In fp32."""
    stored = StoredAdapter(folder, model)
    pairs = {name: Pair(down.float(), up.float()).to(device) for name, down, up in stored.pairs()}
    return Adapter(stored.scale, pairs)


def new_adapter(
    model: PreTrainedModel, lora: Lora, seed: int, start: Path | None = None
) -> Adapter:
    """In fp32. Without a stored one to `start` from, it has PEFT's start, and changes nothing."""
    if start:
        return stored_adapter(start, model, model.device)
    generator = torch.Generator().manual_seed(seed)  # Every rank must draw the same.
    pairs = {}
    for name, (inputs, outputs) in _linears(model).items():
        if _matches(name, lora.targets):
            bound = inputs**-0.5
            down = torch.empty(lora.rank, inputs).uniform_(-bound, bound, generator=generator)
            pairs[name] = Pair(down, torch.zeros(outputs, lora.rank)).to(model.device)
    return Adapter(lora.alpha / lora.rank, pairs)


def _linears(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    """The widths of those in the decoder's layers. A mixture's experts are not among them."""
    inside = {module for layer in layers_of(model) for module in layer.modules()}
    found = ((name, widths_of(each)) for name, each in model.named_modules() if each in inside)
    return {name: widths for name, widths in found if widths}


def _matches(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)
