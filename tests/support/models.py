import torch
from transformers import AutoConfig, AutoModelForCausalLM

from node.engines.model import build_model
from node.engines.torch_engine import TorchEngine


def random_model(architecture, folder, seed=0, width=32, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    if architecture != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "sliding_window": None}
    spread = 0.2 * (32 / width) ** 0.5
    config = AutoConfig.for_model(
        architecture, vocab_size=300, initializer_range=spread, **sizes, **settings
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def torch_engine(folder, precision):
    return TorchEngine(build_model(folder, precision))
