"""The fp32 weights and Adam's moments as a torch distributed checkpoint, for any count of ranks."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp

from node.errors import UserError
from node.runtime.disk import full_disk_in, try_a_write
from node.runtime.scratch import ScratchFolder
from node.runtime.watchdog import patiently
from trainer.model.adapter_files import export_adapted, write_adapted
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import write_policy

warnings.filterwarnings("ignore", "torch.distributed is disabled")

_MOMENTS = ("exp_avg", "exp_avg_sq")
_dcp = cast(Any, dcp)

Weights = Mapping[str, torch.Tensor]


@patiently()
def save_state(weights: Weights, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    try:
        _dcp.save(_tensors(weights, optimizer), checkpoint_id=folder)
    except _dcp.CheckpointException as error:
        for failure, _ in error.failures.values():
            if full := full_disk_in(failure, folder):
                raise full from None
        with suppress(OSError):  # torch's own error may hide the cause.
            try_a_write(folder.parent)
        raise UserError(f"cannot save the training state in {folder}: {_cause(error)}") from None


@patiently()
def load_state(weights: Weights, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    tensors = _tensors(weights, optimizer)
    _load(tensors, folder)
    for state in optimizer.state.values():
        state["step"].copy_(tensors["updates"])


def export_state(
    folder: Path,
    description: Path,
    target: Path,
    lora_spec: LoraSpec | None = None,
    in_fp32: bool = False,
) -> None:
    """As the policy that was published of it, unless it is to keep every bit."""
    dtype = torch.float32 if in_fp32 else torch.bfloat16
    try:
        stored = _dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    except OSError as error:
        raise UserError(f"cannot read the training state in {folder}: {error}") from error
    shapes = {k.removeprefix("weight/"): v.size for k, v in stored.items() if "weight/" in k}

    def read(name: str) -> torch.Tensor:
        _load({f"weight/{name}": (tensor := torch.empty(shapes[name]))}, folder)
        return tensor

    if lora_spec:
        write_adapted(shapes, read, lora_spec, target, dtype)
    else:
        write_policy(shapes, read, description, target, dtype)


def export_saved_state(
    folder: Path,
    description: Path,
    target: Path,
    lora_spec: LoraSpec | None,
    merged: bool,
    in_fp32: bool = False,
) -> None:
    """As a model. Of a LoRA run it is the adapter alone, unless that is to be `merged`."""
    if lora_spec:
        with ScratchFolder(lora_spec.base.parent) as scratch:  # Where links can be made.
            policy = scratch / "policy"
            export_state(folder, description, policy, lora_spec, in_fp32)
            export_adapted(policy, description, lora_spec, target, merged)
    else:
        export_state(folder, description, target, None, in_fp32)


def count_updates(optimizer: torch.optim.Optimizer) -> int:
    return next((int(state["step"]) for state in optimizer.state.values()), 0)


def _tensors(weights: Weights, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    tensors = {"updates": torch.tensor(float(count_updates(optimizer)))}
    for name, weight in weights.items():
        # torch's own `get_state_dict` makes the moments by a step, which Adam would then count.
        state = optimizer.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            state.update({moment: torch.zeros_like(weight.detach()) for moment in _MOMENTS})
        tensors[f"weight/{name}"] = weight.detach()
        tensors |= {f"{moment}/{name}": state[moment] for moment in _MOMENTS}
    return tensors


def _load(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    try:
        _dcp.load(tensors, checkpoint_id=folder)
    except _dcp.CheckpointException as error:
        raise UserError(
            f"cannot load the training state in {folder} ({_cause(error)}); "
            "restore it from a backup, or begin another run with --fresh"
        ) from None


def _cause(error: Any) -> str:
    return repr(next(iter(error.failures.values()))[0])
