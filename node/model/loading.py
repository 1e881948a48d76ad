"""Any causal language model of transformers, built from a stranger's folder that is never run.

The architectures in `OUR_ATTENTION` take `node.model.attention`, which is the fast path. Every
other runs one sequence at a time, through the library's own attention and cache.
"""

import copy
import json
import os
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers import __version__ as transformers_version
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.generic import ModelOutput

from node.errors import UserError
from node.model import int4
from node.model.attention import ATTENTION, Attention
from node.model.conversions import plan_conversions, stored_form, tensors_of
from node.model.devices import ExactPowers, best_device, count_new_shapes, pin_numerics
from node.model.norms import fuse_norms
from node.model.products import CpuLinear, multiply, through_frozen
from node.model.settings import read_settings
from node.model.tensors import holds_int4
from node.model.traits import is_mixture
from node.model.weights import load_policy
from node.protocol.run import Precision
from node.runtime.watchdog import report_progress

# Some models would download a kernel from the hub and run it.
os.environ["USE_HUB_KERNELS"] = "0"

#: Tokens meet only in these models' attention, and each layer of that has the same shape.
OUR_ATTENTION = (
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "granite",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen3_moe",
    "smollm3",
)
# transformers lists these as causal, but they do not predict a token from those before it alone.
_NOT_CAUSAL = ("cpmant", "prophetnet", "xlm", "xlnet")
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
# For a model that names no limit, as a recurrent one. It is above the longest prompt and answer.
_ENDLESS_CONTEXT = 1 << 20
# A head is widened to fp32 this many weights at a time.
_HEAD_SLICE = 1 << 20
_CPU = torch.device("cpu")


def safe_settings(folder: Path) -> dict[str, Any]:
    settings = read_settings(folder)
    kind = settings.get("model_type")
    if str(kind) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UserError(
            f"the architecture {kind!r} is not a causal language model of transformers "
            f"{transformers_version}; a newer one may have it, but a model's own code is never run"
        )
    return settings


def context_of(config: PreTrainedConfig) -> int:
    """The most tokens that a prompt and its completion may have together."""
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
        # Beyond this, a prefill turns the early tokens by other angles than their decoder did.
        return int(rope["original_max_position_embeddings"])
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", 0)
    return int(limit) if limit and limit > 0 else _ENDLESS_CONTEXT


@torch.inference_mode(False)  # Weights that are made in it cannot be loaded outside it.
def empty_model(
    folder: Path, precision: Precision, device: torch.device, in_int4: bool | None = None
) -> PreTrainedModel:
    """The folder's model, with no weights loaded. On a CPU, those take no memory until written.

    Its layers are `in_int4` if the folder's are, unless the caller says otherwise.
    """
    settings = safe_settings(folder)
    pin_numerics()
    try:
        config = AutoConfig.for_model(**settings)
        # The position tables are made on the CPU, so that every device gets the same bits.
        with device if device.type == "meta" else _CPU, no_init_weights(), ExactPowers():
            model: PreTrainedModel = cast(Any, AutoModelForCausalLM).from_config(
                config, dtype=DTYPES[precision], attn_implementation=_attention_for(config)
            )
    except Exception as error:  # Each architecture refuses a bad setting in a way of its own.
        if is_out_of_memory(error):
            raise
        raise UserError(f"cannot build a model from {folder / 'config.json'}: {error}") from error
    model.tie_weights()
    if holds_int4(folder) if in_int4 is None else in_int4:
        for name in quantisable(model):
            model.set_submodule(name, int4.Int4Linear(cast(Any, model.get_submodule(name))))
    if device.type == "cpu":
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = CpuLinear
    if device.type not in ("cpu", "meta"):
        _move_without_weights(model, device)
    if model.config._experts_implementation == "auto":
        # On CUDA the library might otherwise copy an expert's weights for each token.
        model.set_experts_implementation("grouped_mm")
    # Never in training mode: dropout would make the trainer's policy differ from the workers'.
    model.train(False)
    for layer in layers_of(model):
        layer.register_forward_hook(_report_layer)
    if precision == "fp16":
        head = model.get_output_embeddings()
        head.forward = partial(_head_in_fp32, head)
    return model


def quantisable(model: PreTrainedModel) -> list[str]:
    """The layers that a 4-bit model has in 4 bits. The embeddings and the head are not."""
    inside = {module for layer in layers_of(model) for module in layer.modules()}
    return [name for name, each in model.named_modules() if each in inside and int4.can_hold(each)]


def why_not_int4(model: PreTrainedModel) -> str | None:
    """Of a model that is not in 4 bits yet."""
    names = quantisable(model)
    if is_mixture(json.loads(model.config.to_json_string())):
        return "it is a mixture, whose experts are no linear layers"
    if not names:
        return f"it has no plain linear layer whose inputs are a multiple of {int4.GROUP}"
    stored = stored_form(model, tensors_of(model))
    plan = plan_conversions(model, stored)
    if any(plan[f"{name}.weight"].converter for name in names):
        return "its layers are stored in other shapes than they compute in"
    return None


def quantization_config(model: PreTrainedModel) -> dict[str, Any]:
    """That of this model in 4 bits, whether or not it is so."""
    taken = set(quantisable(model))
    linears = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    return int4.quantization_config(name for name in linears if name not in taken)


def _move_without_weights(model: torch.nn.Module, device: torch.device) -> None:
    for weight in model.parameters():
        weight.data = torch.empty_like(weight, device=device)
    model.to(device)


def _attention_for(config: PreTrainedConfig) -> str | None:
    """The name of the attention to build it with. None leaves the choice to the library."""
    text = config.get_text_config(decoder=True)
    sees_ahead = getattr(text, "use_bidirectional_attention", False) in (True, "all")
    # GPT-NeoX, which Pythia is, has this setting off and never reads it.
    is_decoder = getattr(text, "is_decoder", True) or config.model_type.startswith("gpt_neox")
    if sees_ahead or not is_decoder or config.model_type in _NOT_CAUSAL:
        raise ValueError("it is not a causal model, which predicts a token from those before it")
    if config.model_type in OUR_ATTENTION:
        return ATTENTION
    return "eager" if getattr(text, "attn_logit_softcapping", None) else None


def _report_layer(_: torch.nn.Module, inputs: object, output: Any) -> None:
    report_progress()
    hidden = output[0] if isinstance(output, tuple) else output
    if getattr(hidden, "requires_grad", False):  # The backward pass reports each layer too.
        hidden.register_hook(lambda _: report_progress())


def _head_in_fp32(head: Any, hidden: torch.Tensor) -> torch.Tensor:
    """The head's logits in fp32. Its weights stay in fp16, since they may be the embeddings too."""
    logits = through_frozen(hidden, partial(_wide_product, head.weight), lambda: head.weight)
    return logits if head.bias is None else logits + head.bias


def _wide_product(weight: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    if hidden.is_cuda:
        product = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32)
        return cast(torch.Tensor, product.unflatten(0, hidden.shape[:-1]))
    wide = hidden.float()
    slices = weight.split(max(1, _HEAD_SLICE // hidden.shape[-1]))
    return torch.cat([multiply(wide, each) for each in slices], -1)


def build_model(
    folder: Path, precision: Precision, device: torch.device | None = None
) -> PreTrainedModel:
    """A checkpoint's model, by default on the best device, with its weights and any adapter."""
    model = empty_model(folder, precision, device or best_device()).requires_grad_(False)
    load_policy(model, folder)
    if model.device != _CPU and knows_attention(model):
        fuse_norms(model)
    if model.device.type == "cuda" and holds_int4(folder):
        int4.fused_product(model.dtype, model.device)  # Its check waits, which no graph may.
    return model


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch has run out of memory.

    MPS and the CPU's allocator raise a plain `RuntimeError`, with no code, so only torch's text
    tells.
    """
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def knows_attention(model: PreTrainedModel) -> bool:
    """Whether the model takes our attention. If not, each sequence needs a pass of its own."""
    return bool(model.config._attn_implementation == ATTENTION)


def layers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The decoder's layers, in order: the list of modules that holds the most weights."""
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters())))


def hidden_states(
    model: PreTrainedModel, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention
) -> torch.Tensor:
    """The final hidden states, `[tokens, width]`, of tokens that `attention` relates."""
    output = model.base_model(
        input_ids=tokens[None],
        position_ids=positions[None],
        use_cache=False,
        attention=attention,
    )
    return cast(torch.Tensor, output.last_hidden_state[0])


def run_body(model: PreTrainedModel, tokens: list[list[int]], **options: object) -> ModelOutput:
    """Sequences of one length, through all of the model but its head, in the library's own way."""
    count_new_shapes(model.device)
    body = getattr(model, _body_name(model))
    inputs = torch.tensor(tokens, device=model.device)
    return cast(ModelOutput, body(input_ids=inputs, return_dict=True, **options))


def logits_of(model: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    """Models scale and cap their logits in many ways, so this runs the model's own code for it."""
    report_progress()
    top = copy.copy(model)
    name = _body_name(model)
    top._modules = model._modules | {
        name: cast(Any, _KnownBody(getattr(model, name), hidden[None]))
    }
    return cast(torch.Tensor, top.forward(inputs_embeds=hidden[None], return_dict=True).logits[0])


def _body_name(model: PreTrainedModel) -> str:
    return next(n for n, each in model.named_children() if isinstance(each, PreTrainedModel))


class _KnownBody:
    """Stands for a model's body and for that body's output, whose hidden states are known."""

    def __init__(self, body: torch.nn.Module, hidden: torch.Tensor) -> None:
        self._body = body
        self.last_hidden_state = hidden

    @property
    def decoder(self) -> "_KnownBody":
        """As an attribute it would be a cycle, which keeps the hidden states alive."""
        return self

    def __call__(self, *_: object, **options: object) -> "_KnownBody":
        return self

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> object:
        return getattr(self._body, name, None)


def training_precision(precision: Precision, device: torch.device) -> Precision:
    """For a learner with a model of its own. In fp16, gradients would have to be scaled."""
    if precision != "fp16":
        return precision
    return "fp32" if device.type == "cpu" else "bf16"
