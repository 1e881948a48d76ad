"""What the torch engine asks of a model and its cache."""

from collections.abc import Sequence
from typing import Protocol

import torch
from transformers import PreTrainedConfig


class Decoder(Protocol):
    """Holds some sequences, each in a row. Both methods return final hidden states, one a row."""

    def enter(self, sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """Prefill these, as new rows after the last. Returns the states of the new rows alone."""

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        """Row i becomes what row `parents[i]` was, and one more token. `parents` never falls.

        A row that is named twice forks, and one that is not named is dropped.
        """


def cache_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Only CUDA multiplies 16-bit numbers into fp32. Elsewhere they are widened once, as stored."""
    return dtype if device.type == "cuda" else torch.float32


def cache_bytes_a_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """The keys and values of all layers. It is too high for a model with recurrent layers."""
    config = config.get_text_config(decoder=True)
    # Before transformers had layers of different shapes, a config had no list of them.
    layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
    return sum(2 * _key_width(layer) * dtype.itemsize for layer in layers)


def _key_width(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int((getattr(config, "num_key_value_heads", None) or heads) * head_width)
