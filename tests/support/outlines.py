"""The shapes of some published models, as folders with a config and no weights."""

import json

_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
_SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 49152, 576, 1536, 30, 9, 3, 64, True),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": (
        *("qwen2", 151936, 1536, 8960, 28, 12, 2, 128, False),
    ),
    "Qwen/Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True),
    "Qwen/Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False),
    "Qwen/QwQ-32B": ("qwen2", 152064, 5120, 27648, 64, 40, 8, 128, False),
}


def outline(name, folder):
    (folder / "config.json").write_text(json.dumps(dict(zip(_KEYS, _SHAPES[name], strict=True))))
    return folder
