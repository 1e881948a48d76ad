"""A transformers model that is built from a stranger's folder without running any of it.

Attention is handed in with each forward pass. That is how one model serves prefix trees, the
decoder's cache and training, with no mask or cache of the library's own.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from node.errors import UserError
from node.protocol.run import Precision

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
    try:
        settings = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {folder / 'config.json'}: {error}") from error
    check_architecture(settings)
    return {
        name: value
        for name, value in settings.items()
        if not name.startswith("_") and not any(word in name for word in _UNSAFE)
    }


def build_model(
    folder: Path, precision: Precision, device: torch.device | None = None
) -> PreTrainedModel:
    """The model of a checkpoint, by default on the best device, with its weights loaded."""
    safe = safe_settings(folder)
    with device or best_device(), no_init_weights():
        model: PreTrainedModel = cast(Any, AutoModelForCausalLM).from_config(
            AutoConfig.for_model(**safe), dtype=DTYPES[precision], attn_implementation=ATTENTION
        )
    model.tie_weights()
    load_weights(model.requires_grad_(False).train(False), folder)
    return model


@torch.no_grad()
def load_weights(model: PreTrainedModel, folder: Path) -> None:
    """Overwrite every parameter in place, one tensor at a time."""
    waiting = dict(model.named_parameters())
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
    return cast(torch.Tensor, cast(Any, model).lm_head(hidden))
