"""From a model's folder to its weights."""

from collections.abc import Container, Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedModel

from node.engines.folder.conversions import Conversion, Tensors, plan_conversions, tensors_of
from node.engines.folder.tensors import Rows, StoredTensors, pieces, stored_tensors
from node.errors import UserError
from node.runtime.watchdog import patiently

# A validator that streams a model's layers loads from one folder many times.
_plans = WeakKeyDictionary[PreTrainedModel, tuple[StoredTensors, dict[str, Conversion]]]()


def find_model(name: str, with_weights: bool = True) -> Path:
    """The folder of this name, or else the Hugging Face model, downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        wanted = ["*.json", "*.jinja", "*.txt", "*.model"] + ["*.safetensors"] * with_weights
        with patiently():
            return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load the model {name!r}: it is not a folder, "
            f"and Hugging Face did not give it ({cause})"
        ) from error


@torch.no_grad()
def load_weights(model: PreTrainedModel, folder: Path, names: Container[str] | None = None) -> None:
    """Overwrite these parameters and persistent buffers in place, or all, a piece at a time."""
    stored, held = stored_tensors(folder), tensors_of(model)
    plan = _plan(model, stored)
    # Tied tensors are one tensor under several names, of which a checkpoint needs to have any one.
    aliases: dict[int, list[str]] = {}
    for name, tensor in held.items():
        aliases.setdefault(id(tensor), []).append(name)
    waiting: dict[str, torch.Tensor] = {}
    for same in aliases.values():
        if names is None or any(name in names for name in same):
            if not (given := [name for name in same if name in plan]):
                raise _lacking(stored, same[0])
            waiting[given[0]] = held[given[0]]
    while waiting:
        conversion = plan[next(iter(waiting))]
        targets = {name: waiting.pop(name) for name in conversion.names if name in waiting}
        for name, rows, values in _read(model, stored, conversion, targets):
            if values is None or values.shape != targets[name][rows].shape:
                raise _misshapen(stored, conversion)
            targets[name][rows].copy_(values)
            del values  # It keeps its file mapped.


def _plan(model: PreTrainedModel, stored: StoredTensors) -> dict[str, Conversion]:
    if model not in _plans or _plans[model][0] is not stored:
        _plans[model] = stored, plan_conversions(model, stored.files)
    return _plans[model][1]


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
