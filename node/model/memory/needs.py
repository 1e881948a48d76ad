"""The one estimate of the memory that generating and validating take.

An engine goes by it when it loads a model, the trainer when it shares out its device, and a node
when it chooses its role, by the estimate that the owner puts in the run's head.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from node.model.devices import lacks_bf16
from node.model.loading import empty_model, layers_of
from node.model.memory.footprint import Footprint, pack_tokens
from node.protocol.fields import GiB
from node.protocol.run import Precision, Recipe, RoleMemory, RunMemory

#: A process's libraries, or its context on a GPU.
PROCESS_MEMORY = 1 * GiB
#: A GPU with room for fewer samples at a time is slow, so a run is planned for this many.
USUAL_SAMPLES = 16
# A cache has pages that are not full, and is copied a layer at a time as it grows.
_PAGES_SLACK = 1.25
#: On CUDA it has segments, each with some headroom, and some room after the last.
SEGMENTS_SLACK = 1.1


@dataclass(frozen=True)
class Needs:
    """The bytes that work on samples of `longest` tokens takes, beside the libraries' own."""

    footprint: Footprint
    longest: int
    #: Of the largest pass.
    tokens: int
    #: The adapter that the model computes with.
    adapter: int
    #: A token's keys and values, which only generating needs.
    cached_token: float
    #: What one layer's part of a cache takes while it is moved, as a share of that cache.
    moved_share: float

    @staticmethod
    def of(
        folder: Path,
        precision: Precision,
        device: torch.device,
        longest: int,
        adapter_parameters: int = 0,
        in_int4: bool | None = None,
    ) -> "Needs":
        outline = empty_model(folder, precision, torch.device("meta"), in_int4)
        slack = SEGMENTS_SLACK if device.type == "cuda" else _PAGES_SLACK
        return Needs(
            footprint=Footprint.of(outline, device),
            longest=longest,
            tokens=max(longest, pack_tokens(device)),
            adapter=adapter_parameters * outline.dtype.itemsize,
            cached_token=cache_bytes_a_token(outline.config, cache_type(outline.dtype, device))
            * slack,
            moved_share=1 / len(layers_of(outline)),
        )

    @property
    def model(self) -> int:
        return self.footprint.weights + self.adapter

    @property
    def whole(self) -> int:
        """For scoring, with the whole model on the device."""
        return self.footprint.whole(self.tokens) + self.adapter

    @property
    def streamed(self) -> int:
        return self.footprint.streamed(self.tokens) + self.adapter

    @property
    def cache(self) -> int:
        """Of one sample."""
        return int(self.longest * self.cached_token)

    def decoding(self, samples: int = 1, shared: int = 0) -> int:
        """Beside the model, for this many at a time. `shared` tokens of prompts are not cached."""
        cache = (samples * self.longest - shared) * self.cached_token
        beside = max(self.footprint.decoding(self.longest, samples), cache * self.moved_share)
        return int(cache + beside)

    @property
    def generating(self) -> int:
        """The least for a worker. It scores too, in its self-test, but not while it decodes."""
        return max(self.whole, self.model + self.decoding())


def run_memory(folder: Path, recipe: Recipe) -> RunMemory:
    """What a node needs for the longest sample of a run. The folder need have no weights."""

    def on(device: str) -> RoleMemory:
        needs = Needs.of(
            folder,
            recipe.precision,
            torch.device(device),
            longest=recipe.longest_prompt + recipe.sampling.max_tokens,
            adapter_parameters=recipe.lora.parameters if recipe.lora else 0,
            in_int4=bool(recipe.model.quantization),
        )
        return RoleMemory(
            generating=PROCESS_MEMORY + needs.generating,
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
