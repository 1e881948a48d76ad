"""From a model's folder to its weights."""

from collections.abc import Container
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from node.errors import UserError
from node.runtime.watchdog import patiently, report_progress


def find_model(name: str) -> Path:
    """The folder of this name, or else the Hugging Face model, downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        wanted = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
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
    """Overwrite these parameters in place, or all, one tensor at a time."""
    waiting = {n: each for n, each in model.named_parameters() if names is None or n in names}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    # GPT-2's files name the tensors of the base model.
                    name = key if key in waiting else f"{model.base_model_prefix}.{key}"
                    if (parameter := waiting.pop(name, None)) is None:
                        continue
                    stored = file.get_tensor(key)
                    if stored.shape != parameter.shape:
                        raise UserError(f"{name} in {path} does not have the shape in config.json")
                    parameter.copy_(stored)
                    report_progress()
        except SafetensorError as error:
            raise UserError(f"cannot read {path}: {error}") from error
    if waiting:
        raise UserError(f"the checkpoint {folder} lacks the tensor {next(iter(waiting))}")
