"""Between the tensors that a checkpoint stores and those that a model's modules hold.

They differ in names, and at times in shapes: a mixture stores each expert apart, and holds a
layer's experts as one tensor. The rules are those of transformers. Its own loader applies them to a
whole model at once, so here they are cut into conversions that can each be made alone.
"""

import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from node.model.tensors import Rows

Tensors = dict[str, torch.Tensor]

# From the names that a multimodal model gives its language model, to that model's own.
_TEXT_PART = {
    r"^language_model\.lm_head": "lm_head",
    r"^language_model\.model": "model",
    r"^model\.(?:language|text)_model": "model",
}


@dataclass
class Conversion:
    """How the stored tensors `keys` make the model's tensors `names`. Most are one of each."""

    names: list[str]
    converter: WeightConverter | None
    keys: list[str] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)

    def stacks_experts(self, shape: torch.Size) -> bool:
        """Whether each row of the one tensor that this makes comes from stored ones of its own."""
        if self.converter is None or len(self.names) > 1:
            return False
        first, *others = self.converter.operations
        return (
            isinstance(first, MergeModulelist)
            and first.dim == 0
            and all(isinstance(each, Concatenate) and each.dim > 0 for each in others)
            and all(len(keys) == shape[0] for keys in self._by_pattern().values())
        )

    def of_experts(self, rows: Rows) -> "Conversion":
        """The part of a conversion that `stacks_experts` which makes only these."""
        part = Conversion(self.names, self.converter)
        for pattern, keys in self._by_pattern().items():
            taken = keys if rows is ... else keys[rows]
            part.keys += taken
            part.patterns += [pattern] * len(taken)
        return part

    def to_model(self, model: PreTrainedModel, stored: Iterable[torch.Tensor]) -> Tensors:
        """The model's tensors, from a stored one for each key."""
        if self.converter is None:
            return dict(zip(self.names, stored, strict=True))
        converter = cast(Any, deepcopy(self.converter))  # It collects its inputs in itself.
        for key, pattern, tensor in zip(self.keys, self.patterns, stored, strict=True):
            converter.add_tensor(self.names[0], key, pattern, tensor)
        made = converter.convert(self.names[0], model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def to_stored(self, model: PreTrainedModel, held: Tensors) -> Tensors:
        """The stored tensors, from one of the model's for each name."""
        if self.converter is None:
            return {self.keys[0]: held[self.names[0]]}
        return stored_form(model, held)

    def _by_pattern(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key, pattern in zip(self.keys, self.patterns, strict=True):
            keys.setdefault(pattern, []).append(key)
        return keys


def in_text_part(name: str) -> str | None:
    """A tensor's name within a multimodal model's language model, or None if it is not of that."""
    renamed = (re.subn(pattern, own, name) for pattern, own in _TEXT_PART.items())
    return next((each for each, count in renamed if count), None)


def tensors_of(model: torch.nn.Module) -> Tensors:
    """What a checkpoint gives: parameters, under each of their names, and persistent buffers."""
    # Not `state_dict`, whose hooks would disturb a model that is partly sharded.
    tensors: Tensors = dict(model.named_parameters(remove_duplicate=False))
    for name, buffer in model.named_buffers():
        owner, _, own_name = name.rpartition(".")
        if own_name not in model.get_submodule(owner)._non_persistent_buffers_set:
            tensors[name] = buffer
    return tensors


def stored_form(model: PreTrainedModel, held: Tensors) -> Tensors:
    """These tensors of the model as `save_pretrained` stores them, and as vLLM reads them."""
    return cast(Tensors, revert_weight_conversion(model, held))


def plan_conversions(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, Conversion]:
    """For each tensor of the model that these stored ones can make, the way to make it."""
    rules = get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    held = tensors_of(model)
    prefix = model.base_model_prefix
    plan: dict[str, Conversion] = {}
    # Experts are stacked in this order, in which 2 comes before 10.
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(
            in_text_part(key) or key, renamings, converters, prefix, held
        )
        if name not in held and key in held:
            name = key
            pattern = None
        if name not in held:
            continue
        if pattern is None:
            plan.setdefault(name, Conversion([name], None, [key]))
            continue
        if name not in plan:
            converter = by_pattern[pattern]
            names = _siblings(name, converter.target_patterns, held)
            plan |= dict.fromkeys(names, Conversion(names, converter))
        if plan[name].converter:
            plan[name].keys.append(key)
            plan[name].patterns.append(pattern)
    return plan


def _siblings(first: str, targets: Sequence[str], held: Tensors) -> list[str]:
    """A converter that splits a tensor is known by the name of the first part."""
    others = (first.replace(targets[0], each) for each in targets[1:])
    return [first, *(name for name in others if name in held)]
