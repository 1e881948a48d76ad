"""A transformers model that is built from a stranger's folder without running any of it.

Attention is handed in with each forward pass. That is how one model serves prefix trees, the
decoder's cache and training, with no mask or cache of the library's own.
"""

from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from node.errors import UserError
from node.protocol.fields import MiB
from node.protocol.run import Precision
from node.runtime.documents.nesting import parse_json
from node.runtime.documents.reading import read_limited
from node.runtime.watchdog import patiently, report_progress

# Those whose logits are a plain linear map of the final hidden state, as the proofs assume.
ARCHITECTURES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
ATTENTION = "intellect_node"
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Settings through which a config can make transformers fetch or run code.
_UNSAFE = ("auto_map", "quantization_config", "implementation", "kernel")

# (layer, query, key, value, scale) -> output. Each tensor is [1, heads, tokens, head width].
Attention = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    attention: Attention,
    scaling: float | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    report_progress()
    if query.requires_grad:  # The backward pass reports each layer too.
        query.register_hook(lambda _: report_progress())
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attention(module.layer_idx, query, key, value, scale).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attend)


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def check_architecture(settings: dict[str, Any]) -> None:
    kind = settings.get("model_type")
    if kind not in ARCHITECTURES:
        raise UserError(f"the architecture {kind!r} is not one of {', '.join(ARCHITECTURES)}")
    if settings.get("sliding_window") and settings.get("use_sliding_window", True):
        raise UserError("models with sliding-window attention are not supported")


def safe_settings(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        settings = dict(parse_json(read_limited(path, 16 * MiB)))
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    check_architecture(settings)
    return {
        name: value
        for name, value in settings.items()
        if not name.startswith("_") and not any(word in name for word in _UNSAFE)
    }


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


def empty_model(folder: Path, precision: Precision, device: torch.device) -> PreTrainedModel:
    """On a CPU, weights that have not been written to take no memory."""
    config = AutoConfig.for_model(**safe_settings(folder))
    with device, no_init_weights():
        model: PreTrainedModel = cast(Any, AutoModelForCausalLM).from_config(
            config, dtype=DTYPES[precision], attn_implementation=ATTENTION
        )
    model.tie_weights()
    # Never in training mode: dropout would make the trainer's policy differ from the workers'.
    model.train(False)
    return model


def build_model(
    folder: Path, precision: Precision, device: torch.device | None = None
) -> PreTrainedModel:
    """The model of a checkpoint, by default on the best device, with its weights loaded."""
    model = empty_model(folder, precision, device or best_device()).requires_grad_(False)
    load_weights(model, folder)
    return model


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


def hidden_states(
    model: PreTrainedModel, tokens: list[int], positions: list[int], attention: Attention
) -> torch.Tensor:
    """The final hidden states, `[tokens, width]`, of tokens that `attention` relates."""
    output = model.base_model(
        input_ids=torch.tensor([tokens], device=model.device),
        position_ids=torch.tensor([positions], device=model.device),
        use_cache=False,
        attention=attention,
    )
    return cast(torch.Tensor, output.last_hidden_state[0])


def logits_of(model: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    report_progress()
    return cast(torch.Tensor, cast(Any, model).lm_head(hidden))
