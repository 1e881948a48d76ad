"""From a model's folder to its weights, and to its adapter if it has one."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from node.errors import UserError
from node.model.adapters import Adapter, Pair, slot_of
from node.model.conversions import Conversion, Tensors, plan_conversions, tensors_of
from node.model.stored_adapter import StoredAdapter
from node.model.tensors import Rows, StoredTensors, pieces, stored_tensors
from node.runtime.model_files import has_adapter, weight_files
from node.runtime.watchdog import measuring, report_bytes


@dataclass(frozen=True)
class _Plan:
    """How one model is filled from one folder."""

    stored: StoredTensors
    conversions: dict[str, Conversion]
    #: To be merged into the weights as they are read.
    adapter: StoredAdapter | None


# A validator that streams a model's layers loads from one folder many times.
_plans = WeakKeyDictionary[PreTrainedModel, _Plan]()


# The files from which each model has its base. The policies of a LoRA run are links to the same.
_bases = WeakKeyDictionary[PreTrainedModel, frozenset[object]]()


def load_policy(model: PreTrainedModel, folder: Path) -> None:
    """Make the model the folder's. Of a policy on the same base, only the adapter is read."""
    base = base_of(folder)
    if _bases.pop(model, None) != base or not has_adapter(folder):
        load_weights(model, folder)
    _bases[model] = base
    load_adapter(model, folder)


def base_of(folder: Path) -> frozenset[object]:
    """Equal for two folders whose weights are the very same files."""
    found = [(path.name, path.stat()) for path in weight_files(folder)]
    return frozenset((name, s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in found)


@torch.inference_mode(False)
@torch.no_grad()
def load_adapter(model: PreTrainedModel, folder: Path) -> None:
    """The folder's, or none. It overwrites one of its shapes, whose place a CUDA graph may know."""
    slot = slot_of(model)
    if not has_adapter(folder):
        return slot.put(model, None)
    stored = StoredAdapter(folder, model)
    old = slot.adapter.pairs if slot.adapter else {}
    pairs = {}
    for name, down, up in stored.pairs():
        pair = old.get(name)
        if pair is None or pair.down.shape != down.shape:
            empty = (
                torch.empty_like(e, dtype=model.dtype, device=model.device) for e in (down, up)
            )
            pair = Pair(*empty).requires_grad_(False)
        pairs[name] = pair
        pair.down.copy_(down)
        pair.up.copy_(up)
    return slot.put(model, Adapter(stored.scale, pairs))


@torch.no_grad()
def load_weights(
    model: PreTrainedModel, folder: Path, names: Container[str] | None = None, merges: bool = False
) -> None:
    """Overwrite these parameters and persistent buffers in place, or all, a piece at a time.

    If it `merges`, they come merged with the folder's adapter.
    """
    plan = _plan(model, folder, merges)
    held = tensors_of(model)
    # Tied tensors are one tensor under several names, of which a checkpoint needs to have any one.
    aliases: dict[int, list[str]] = {}
    for name, tensor in held.items():
        aliases.setdefault(id(tensor), []).append(name)
    waiting: Tensors = {}
    for same in aliases.values():
        if names is None or any(name in names for name in same):
            waiting[_stored_name(plan, same)] = held[same[0]]
    with measuring():
        _fill(model, plan, waiting, is_shown=names is None)


def read_weight(outline: PreTrainedModel, folder: Path, name: str) -> torch.Tensor:
    """One parameter of a meta model, on the CPU, merged with the folder's adapter."""
    plan = _plan(outline, folder, merges=True)
    held = tensors_of(outline)
    same = [each for each, tensor in held.items() if tensor is held[name]]
    read = torch.empty_like(held[name], device="cpu")
    _fill(outline, plan, {_stored_name(plan, same): read})
    return read


def base_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """For another's loader: the tensors of the folder's base, as they are stored."""
    stored = stored_tensors(folder)
    for key in stored.files:
        if key not in stored.in_int4:
            yield key, stored.as_stored(key)


def _plan(model: PreTrainedModel, folder: Path, merges: bool) -> _Plan:
    stored = stored_tensors(folder)
    merges = merges and has_adapter(folder)
    known = _plans.get(model)
    if not known or known.stored is not stored or bool(known.adapter) != merges:
        adapter = StoredAdapter(folder, model) if merges else None
        _plans[model] = _Plan(stored, plan_conversions(model, stored.files), adapter)
    return _plans[model]


def _stored_name(plan: _Plan, aliases: list[str]) -> str:
    given = [name for name in aliases if name in plan.conversions]
    if not given:
        raise _lacking(plan.stored, aliases[0])
    return given[0]


def _fill(model: PreTrainedModel, plan: _Plan, waiting: Tensors, is_shown: bool = False) -> None:
    done, total = 0, sum(each.nbytes for each in waiting.values())
    while waiting:
        if is_shown:
            report_bytes("loading the model", done, total)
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
        done += sum(each.nbytes for each in targets.values())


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
