"""A LoRA run's base in 4 bits. The owner makes it once, and publishes those very bytes."""

from collections.abc import Iterator
from pathlib import Path

import torch

from node.errors import UserError
from node.model import int4
from node.model.conversions import Tensors, plan_conversions
from node.model.loading import empty_model, quantisable, quantization_config, why_not_int4
from node.model.tensors import StoredTensors, pieces, stored_tensors
from node.runtime.model_files import read_object
from node.runtime.portable import as_json
from node.runtime.watchdog import measuring, report_bytes, report_progress
from trainer.model.policy_files import drafting, write_tensors

_META = torch.device("meta")


def int4_config(description: Path) -> bytes:
    """The config.json of the described model in 4 bits. Refuses one that cannot be so."""
    outline = empty_model(description, "bf16", _META)
    if cause := why_not_int4(outline):
        raise UserError(f'quantization = "int4" cannot take this model, since {cause}')
    settings = read_object(description / "config.json")
    return as_json(settings | {"quantization_config": quantization_config(outline)})


def write_int4(base: Path, description: Path, folder: Path) -> None:
    """From the base in 16 bits, of which it holds one matrix at a time."""
    stored = stored_tensors(base)
    outline = empty_model(description, "bf16", _META)
    plan = plan_conversions(outline, stored.files)
    chosen = {plan[f"{name}.weight"].keys[0] for name in quantisable(outline)}
    outlines: Tensors = {}
    for key in stored.files:
        tensor = stored.as_stored(key).to(_META)
        outlines |= int4.stored_parts(key, tensor) if key in chosen else {key: tensor}
    try:
        with measuring(), drafting(description, folder) as draft:
            (draft / "config.json").write_bytes(int4_config(description))
            write_tensors(outlines, _tensors(stored, chosen), draft)
    except (OSError, FloatingPointError) as error:
        raise UserError(f"cannot write the 4-bit model {folder}: {error}") from error


def _tensors(stored: StoredTensors, chosen: set[str]) -> Iterator[torch.Tensor]:
    done, total = 0, sum(stored.as_stored(key).nbytes for key in stored.files)
    for key in stored.files:
        tensor = stored.as_stored(key)
        report_bytes("quantising the model", done, total)
        done += tensor.nbytes
        if key in chosen:
            parts = [_quantised(tensor[rows]) for rows in pieces(tensor.shape)]
            yield from map(torch.cat, zip(*parts, strict=True))
            yield torch.tensor(tensor.shape)
        else:
            yield tensor


def _quantised(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    report_progress()
    return int4.quantise(rows)
