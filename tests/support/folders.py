"""Model folders as transformers saves them, and the one-layer models in `tests/cases/models`."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

CASES = Path(__file__).parents[1] / "cases" / "models"
SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Over 10 experts, which a sort by text would stack in the wrong order.
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_conv_kernel_dim": 3,
}
SETTINGS = {
    **{name: {} for name in ("gpt2", "llama", "qwen2", "qwen3", "gemma2", "gemma3_text")},
    **{name: {} for name in ("mistral", "phi3", "olmo2", "smollm3")},
    "qwen3_5_text": _LINEAR,
    "qwen3_moe": _EXPERTS,
    # Its checkpoints have other names than its modules.
    "mixtral": {"num_local_experts": 12},
    # Its routers have a persistent buffer.
    "glm4_moe": {"n_routed_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def scrambled(model):
    """With no tensor left as it was made, so that one which is not loaded shows."""
    for tensor in model.state_dict().values():
        tensor.copy_((tensor + 0.1 * torch.randn_like(tensor)).bfloat16())
    return model.eval()


def save_model(architecture, folder, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **SIZES | SETTINGS[architecture] | settings)
    model = scrambled(AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
