import torch
from transformers import AutoConfig, AutoModelForCausalLM

from node.engines.torch.engine import TorchEngine
from node.model.loading import build_model

_MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
#: What each needs in order to be small, and to show what is particular to it in a short text.
ARCHITECTURES = {
    "gpt2": {},
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": _MIXTURE,
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma2": {
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "sliding_window": 12,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {"sliding_window": 40},
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.2},
    "mixtral": {"num_local_experts": 4, "sliding_window": 12},
    # These go through the library's own attention and cache, as qwen3_5_text does.
    "cohere": {"logit_scale": 0.5},
    "mamba": {"state_size": 4},
}


def random_model(architecture, folder, seed=0, width=32, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    if architecture != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 300, "initializer_range": 0.2 * (32 / width) ** 0.5}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = AutoConfig.for_model(
        architecture, **sizes | ARCHITECTURES.get(architecture, {}) | settings
    )
    attention = "eager" if architecture == "gemma2" else None  # The only one that caps scores.
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    model.save_pretrained(folder)
    return model


def torch_engine(folder, precision):
    return TorchEngine(build_model(folder, precision))
