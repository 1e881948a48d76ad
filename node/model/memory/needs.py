"""The one estimate of the memory that generating and validating take.

An engine goes by it when it loads a model, the trainer when it shares out its device, and a node
when it chooses its role, by the estimate that the owner puts in the run's head.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from node.model.devices import lacks_bf16
from node.model.loading import empty_model
from node.model.memory.footprint import Footprint, pack_tokens
from node.protocol.fields import GiB
from node.protocol.run import Precision, Recipe, RoleMemory, RunMemory

#: A process's libraries, or its context on a GPU.
PROCESS_MEMORY = 1 * GiB
# A cache has pages that are not full, and is copied a layer at a time as it grows.
_CACHE_SLACK = 1.25


@dataclass(frozen=True)
class Needs:
    """The bytes that work on one sample of `longest` tokens takes, beside the libraries' own."""

    whole: int
    streamed: int
    #: The keys and values of that sample, which only generating needs. The others leave it out.
    cache: int
    footprint: Footprint
    #: Of the largest pass.
    tokens: int

    @staticmethod
    def of(folder: Path, precision: Precision, device: torch.device, longest: int) -> "Needs":
        outline = empty_model(folder, precision, torch.device("meta"))
        footprint = Footprint.of(outline, device)
        tokens = max(longest, pack_tokens(device))
        each = cache_bytes_a_token(outline.config, cache_type(outline.dtype, device))
        cache = int(longest * each * _CACHE_SLACK)
        return Needs(footprint.whole(tokens), footprint.streamed(tokens), cache, footprint, tokens)


def run_memory(folder: Path, recipe: Recipe) -> RunMemory:
    """What a node needs for the longest sample of a run. The folder need have no weights."""

    def on(device: str) -> RoleMemory:
        longest = recipe.longest_prompt + recipe.sampling.max_tokens
        needs = Needs.of(folder, recipe.precision, torch.device(device), longest)
        return RoleMemory(
            generating=PROCESS_MEMORY + needs.whole + needs.cache,
            validating=PROCESS_MEMORY + min(needs.whole, needs.streamed),
        )

    return RunMemory(cpu=on("cpu"), gpu=on("cuda"))


def cache_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Only CUDA multiplies 16-bit numbers into fp32. Elsewhere they are widened once, as stored."""
    is_widened = device.type != "cuda" or (dtype == torch.bfloat16 and lacks_bf16(device))
    return torch.float32 if is_widened else dtype


def cache_bytes_a_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """The keys and values of all layers. It is too high for a model with recurrent layers."""
    config = config.get_text_config(decoder=True)
    # Before transformers had layers of different shapes, a config had no list of them.
    layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
    return sum(2 * _key_width(layer) * dtype.itemsize for layer in layers)


def head_width(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    return int(getattr(config, "head_dim", None) or config.hidden_size // heads)


def _key_width(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    return int(getattr(config, "num_key_value_heads", None) or heads) * head_width(config)
