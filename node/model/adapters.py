"""LoRA adapters beside a model's linear layers. None is ever merged into a model that runs.

So one copy of the base serves every policy, and the learner too. A model has one `AdapterSlot`, and
computes with whichever `Adapter` is in that.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from transformers import Conv1D

from node.model.int4 import Int4Linear

#: After a layer's name, PEFT's names for its two matrices.
DOWN, UP = ".lora_A.weight", ".lora_B.weight"


def widths_of(module: torch.nn.Module) -> tuple[int, int] | None:
    """Of the input and the output, if it is a layer that an adapter can change."""
    if isinstance(module, Conv1D):  # GPT-2's linear layer, which is stored transposed.
        return module.nx, module.nf
    if isinstance(module, torch.nn.Linear | Int4Linear):
        return module.in_features, module.out_features
    return None


class Pair(torch.nn.Module):
    """One layer's part of an adapter: `down` is `[rank, inputs]`, and `up` is `[outputs, rank]`."""

    def __init__(self, down: torch.Tensor, up: torch.Tensor) -> None:
        super().__init__()
        self.down = torch.nn.Parameter(down)
        self.up = torch.nn.Parameter(up)


@dataclass(frozen=True)
class Adapter:
    """Adds `scale * up @ down @ input` to the output of each layer that `pairs` names."""

    scale: float
    pairs: Mapping[str, Pair]

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """By PEFT's names."""
        return {
            name + ending: weight
            for name, pair in self.pairs.items()
            for ending, weight in ((DOWN, pair.down), (UP, pair.up))
        }


#: With this one, a model is its base.
NO_ADAPTER = Adapter(0.0, {})


class AdapterSlot:
    """The place of the adapter that a model computes with."""

    def __init__(self) -> None:
        self.adapter: Adapter | None = None
        self._hooked: set[str] = set()

    def put(self, model: torch.nn.Module, adapter: Adapter | None) -> None:
        for name in adapter.pairs.keys() - self._hooked if adapter else ():
            model.get_submodule(name).register_forward_hook(partial(self._add, name))
            self._hooked.add(name)
        self.adapter = adapter

    def _add(
        self, name: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        if self.adapter is None or name not in self.adapter.pairs:
            return output
        pair = self.adapter.pairs[name]
        low = torch.nn.functional.linear(inputs[0].flatten(0, -2), pair.down.to(output.dtype))
        # In place, it would have autograd copy the whole gradient.
        add = torch.addmm if torch.is_grad_enabled() else torch.Tensor.addmm_
        rows = add(output.flatten(0, -2), low, pair.up.to(output.dtype).T, alpha=self.adapter.scale)
        return rows.view(output.shape)


def slot_of(model: torch.nn.Module) -> AdapterSlot:
    if not hasattr(model, "adapter_slot"):
        cast(Any, model).adapter_slot = AdapterSlot()
    return cast(AdapterSlot, model.adapter_slot)


@contextmanager
def adapted_by(model: torch.nn.Module, adapter: Adapter | None) -> Iterator[None]:
    """Within this, the model computes with this adapter or with none, in place of its own."""
    slot = slot_of(model)
    own = slot.adapter
    slot.put(model, adapter)
    try:
        yield
    finally:
        slot.put(model, own)
