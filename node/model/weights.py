"""From a model's folder to its weights. If the folder has an adapter, they come merged with it."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from node.errors import UserError
from node.model.conversions import Conversion, Tensors, plan_conversions, tensors_of
from node.model.merging import Adapter
from node.model.tensors import Rows, StoredTensors, pieces, stored_tensors
from node.runtime.model_files import has_adapter


@dataclass(frozen=True)
class _Plan:
    """How one model is filled from one folder."""

    stored: StoredTensors
    conversions: dict[str, Conversion]
    adapter: Adapter | None


# A validator that streams a model's layers loads from one folder many times.
_plans = WeakKeyDictionary[PreTrainedModel, _Plan]()


@torch.no_grad()
def load_weights(model: PreTrainedModel, folder: Path, names: Container[str] | None = None) -> None:
    """Overwrite these parameters and persistent buffers in place, or all, a piece at a time."""
    plan = _plan(model, folder)
    held = tensors_of(model)
    # Tied tensors are one tensor under several names, of which a checkpoint needs to have any one.
    aliases: dict[int, list[str]] = {}
    for name, tensor in held.items():
        aliases.setdefault(id(tensor), []).append(name)
    waiting: Tensors = {}
    for same in aliases.values():
        if names is None or any(name in names for name in same):
            waiting[_stored_name(plan, same)] = held[same[0]]
    _fill(model, plan, waiting)


def read_weight(outline: PreTrainedModel, folder: Path, name: str) -> torch.Tensor:
    """One parameter of a meta model, on the CPU."""
    plan = _plan(outline, folder)
    held = tensors_of(outline)
    same = [each for each, tensor in held.items() if tensor is held[name]]
    read = torch.empty_like(held[name], device="cpu")
    _fill(outline, plan, {_stored_name(plan, same): read})
    return read


def merged_tensors(
    outline: PreTrainedModel, folder: Path, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """For another's loader: the tensors that the folder stores, with any adapter merged."""
    plan = _plan(outline, folder)
    dtype = outline.dtype
    adapted = plan.adapter.weights if plan.adapter else ()
    changed = {key: name for name in adapted for key in plan.conversions[name].keys}
    if any(plan.conversions[name].converter for name in changed.values()):
        raise UserError("the adapter changes weights that are stored fused; pass --engine torch")
    for key in plan.stored.files:
        (tensor,) = plan.stored.read([key], dtype)
        if plan.adapter and key in changed:
            tensor = plan.adapter.merged(changed[key], tensor, device).to(dtype)
        yield key, tensor


def _plan(model: PreTrainedModel, folder: Path) -> _Plan:
    stored = stored_tensors(folder)
    if model not in _plans or _plans[model].stored is not stored:
        adapter = Adapter(folder, model) if has_adapter(folder) else None
        _plans[model] = _Plan(stored, plan_conversions(model, stored.files), adapter)
    return _plans[model]


def _stored_name(plan: _Plan, aliases: list[str]) -> str:
    given = [name for name in aliases if name in plan.conversions]
    if not given:
        raise _lacking(plan.stored, aliases[0])
    return given[0]


def _fill(model: PreTrainedModel, plan: _Plan, waiting: Tensors) -> None:
    while waiting:
        conversion = plan.conversions[next(iter(waiting))]
        targets = {name: waiting.pop(name) for name in conversion.names if name in waiting}
        for name, rows, values in _read(model, plan.stored, conversion, targets):
            target = targets[name][rows]
            if values is None or values.shape != target.shape:
                raise _misshapen(plan.stored, conversion)
            if plan.adapter:
                values = plan.adapter.merged(name, values, target.device, rows)
            target.copy_(values)
            del values  # It keeps its file mapped.


def _read(
    model: PreTrainedModel, stored: StoredTensors, conversion: Conversion, targets: Tensors
) -> Iterator[tuple[str, Rows, torch.Tensor | None]]:
    """What belongs in some rows of a target, in pieces as small as the conversion allows."""
    name, target = next(iter(targets.items()))

    def make(part: Conversion, rows: Rows = ...) -> Tensors:
        tensors = stored.read(part.keys, target.dtype, rows)
        try:
            return part.to_model(model, tensors)
        except (RuntimeError, ValueError, IndexError) as error:
            raise _misshapen(stored, conversion) from error

    if conversion.converter is None and stored.shapes[conversion.keys[0]] == target.shape:
        for rows in pieces(target.shape):
            yield name, rows, make(conversion, rows)[name]
    elif conversion.stacks_experts(target.shape):
        for rows in pieces(target.shape):
            yield name, rows, make(conversion.of_experts(rows)).get(name)
    else:
        made = make(conversion)
        for name in targets:
            yield name, ..., made.pop(name, None)


def _lacking(stored: StoredTensors, name: str) -> UserError:
    if not stored.files:
        return UserError(f"{stored.folder} has no weights in safetensors; pickles are never read")
    return UserError(f"the checkpoint {stored.folder} lacks the tensor {name}")


def _misshapen(stored: StoredTensors, conversion: Conversion) -> UserError:
    key, *others = conversion.keys
    what = f"{key} in {stored.files[key]}"
    if others:
        what = f"{conversion.names[0]}, made of {what} and {len(others)} more,"
    return UserError(f"{what} does not have the shape in config.json")
