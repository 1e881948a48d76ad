"""A transformers model that is built from a stranger's folder without running any of it.

Attention is handed in with each forward pass. That is how one model serves prefix trees, the
decoder's cache and training, with no mask or cache of the library's own.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from node.engines.weights import load_weights
from node.errors import UserError
from node.protocol.fields import MiB
from node.protocol.run import Precision
from node.runtime.documents.nesting import parse_json
from node.runtime.documents.reading import read_limited
from node.runtime.watchdog import report_progress

# Those whose logits are a plain linear map of the final hidden state, as the proofs assume.
ARCHITECTURES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
ATTENTION = "intellect_node"
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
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


def best_device(name: str = "auto") -> torch.device:
    """`name` is what the user gave to --device."""
    if name != "auto":
        return torch.device(name)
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


def knows_attention(model: PreTrainedModel) -> bool:
    """Whether the model takes our attention. If not, each sequence needs a pass of its own."""
    return bool(model.config._attn_implementation == ATTENTION)


def layers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The decoder's layers, in order: the list of modules that holds the most weights."""
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters())))


def is_released_architecture(settings: dict[str, Any]) -> bool:
    """Whether the first release runs a model of this config.json."""
    slides = settings.get("sliding_window") and settings.get("use_sliding_window", True)
    return settings.get("model_type") in ARCHITECTURES and not slides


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
