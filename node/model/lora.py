"""LoRA: which layers get an adapter, and the adapter beside each of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from transformers import PreTrainedModel

from node.errors import UserError
from node.model.loading import layers_of
from node.model.merging import widths_of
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


class Adapters:
    """Adds `alpha / rank * B A x` to the output of each target, with PEFT's names and start."""

    def __init__(self, model: PreTrainedModel, lora: Lora, seed: int) -> None:
        self._scale = lora.alpha / lora.rank
        self._is_on = True
        generator = torch.Generator().manual_seed(seed)  # Every rank must draw the same.
        for name, (inputs, outputs) in _linears(model).items():
            if _matches(name, lora.targets):
                module, bound = model.get_submodule(name), inputs**-0.5
                down = torch.empty(lora.rank, inputs).uniform_(-bound, bound, generator=generator)
                module.lora_A = _linear(down.to(model.device))
                module.lora_B = _linear(torch.zeros(outputs, lora.rank, device=model.device))
                module.register_forward_hook(self._add)

    @contextmanager
    def off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def _add(
        self, module: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        if not self._is_on:
            return output
        down, up = module.get_submodule("lora_A"), module.get_submodule("lora_B")
        # In place, since an output is the largest tensor of its layer and no gradient needs it.
        return output.add_(up(down(inputs[0]) * self._scale))


def _linears(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    """The widths of those in the decoder's layers. A mixture's experts are not among them."""
    inside = {module for layer in layers_of(model) for module in layer.modules()}
    found = ((name, widths_of(each)) for name, each in model.named_modules() if each in inside)
    return {name: widths for name, widths in found if widths}


def _matches(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _linear(weight: torch.Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight)
    return layer
