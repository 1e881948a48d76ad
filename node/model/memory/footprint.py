"""What a model takes of a device, worked out from its shapes. A meta model will do."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from node.model.attention import BLOCK_SCORES, makes_scores
from node.model.int4 import PACKED, Int4Linear
from node.model.loading import knows_attention, layers_of
from node.model.prefix_tree import TREE_TOKENS
from node.protocol.fields import KiB

# Logits are made this many at a time, so that memory does not grow as length x vocabulary.
# On a CPU, a slice of 32 MiB or more would get fresh pages from the kernel every time.
_SLICE_LOGITS, _GPU_SLICE_LOGITS = 1 << 22, 1 << 25
_GPU_PACK_TOKENS = 4096
# A logit or a score in fp32, and the three copies that a mask and a softmax make of it.
_BYTES_A_SCORE = 16
# A logit in fp32 and the copies that a draw makes of it, once in a graph and once outside.
_BYTES_A_DRAWN_LOGIT = 24
# A token's place in its tree, its row of the tree's mask, and its rotary angles.
_BYTES_A_NODE = 3 * KiB
# Linear attention and state-space layers work in fp32, on several copies of their inputs.
_BYTES_A_RECURRENT_VALUE = 24


def logits_at_once(device: torch.device) -> int:
    return _SLICE_LOGITS if device.type == "cpu" else _GPU_SLICE_LOGITS


def pack_tokens(device: torch.device) -> int:
    """For a model that is not being trained. A CPU gains nothing from packs beyond one tree."""
    return TREE_TOKENS if device.type == "cpu" else _GPU_PACK_TOKENS


def stages_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The modules that hold nearly all of the weights, in the order in which a pass needs them."""
    head = cast(Any, model).get_output_embeddings()
    return [model.get_input_embeddings(), *layers_of(model), head]


def streamable(model: PreTrainedModel) -> list[dict[str, torch.nn.Parameter]]:
    """For each stage, its weights by name, but for those that several layers share."""
    names = {each: name for name, each in model.named_parameters()}
    users = Counter(each for layer in layers_of(model) for each in layer.parameters())
    return [
        {names[p]: p for p in stage.parameters() if users[p] <= 1 and _is_weight(names[p], p)}
        for stage in stages_of(model)
    ]


def _is_weight(name: str, parameter: torch.Tensor) -> bool:
    return parameter.is_floating_point() or name.endswith(PACKED)


@dataclass(frozen=True)
class Pairs:
    """The bytes for each pair of a pass's tokens: in masks that last, and within a layer."""

    masks: int = 0
    scores: int = 0
    at_once: float = math.inf

    def scores_of(self, tokens: int) -> int:
        return int(min(tokens**2, self.at_once)) * self.scores


@dataclass(frozen=True)
class Footprint:
    """All in bytes. Where a layer is meant, it is the largest."""

    weights: int
    layer: int
    #: The embedding or the head, whichever is larger.
    end: int
    #: The weights that a streamed model keeps on the device.
    kept: int
    #: One token's hidden state.
    state: int
    #: What a layer computes for one token.
    layer_token: int
    #: What a matrix in 4 bits takes while it is expanded.
    expanded: int
    attention: Pairs
    logits: int
    vocabulary: int

    @staticmethod
    def of(model: PreTrainedModel, device: torch.device) -> "Footprint":
        config, size = model.config.get_text_config(decoder=True), model.dtype.itemsize
        stages = streamable(model)
        sizes = [sum(each.nbytes for each in stage.values()) for stage in stages]
        weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
        streamed = {each for stage in stages for each in stage.values()}
        return Footprint(
            weights=weights,
            layer=max(sizes[1:-1]),
            end=max(sizes[0], sizes[-1]),
            kept=weights - sum(each.nbytes for each in streamed),
            state=config.hidden_size * size,
            layer_token=max(_computed(layer, config, size) for layer in layers_of(model)),
            expanded=_expanded(model, size),
            attention=_pairs(model, config, device),
            logits=logits_at_once(device) * _BYTES_A_SCORE,
            vocabulary=config.vocab_size,
        )

    @property
    def draw(self) -> int:
        """The logits from which one sample draws a token."""
        return self.vocabulary * _BYTES_A_DRAWN_LOGIT

    def logits_of(self, tokens: int) -> int:
        """A few tokens do not fill a slice."""
        return min(self.logits, tokens * self.vocabulary * _BYTES_A_SCORE)

    def waiting(self, tokens: int) -> int:
        """What a pass holds between two layers: its embeddings, its hidden states and its masks."""
        return tokens * (2 * self.state + _BYTES_A_NODE + tokens * self.attention.masks)

    def working(self, tokens: int) -> int:
        """What it needs beside that while it is in a layer."""
        return tokens * self.layer_token + self.attention.scores_of(tokens) + self.expanded

    def scoring(self, tokens: int) -> int:
        """And while its logits are made, and its hidden states are compared with the proofs."""
        return self.logits + 2 * tokens * self.state

    def decoding(self, longest: int, samples: int) -> int:
        """What an engine needs beside its cache. A sample that was set aside is prefilled whole."""
        tokens = max(longest, TREE_TOKENS)
        return self.waiting(tokens) + self.working(tokens) + samples * self.draw

    def whole(self, tokens: int) -> int:
        """The model, and a pass of this many tokens."""
        return self.weights + self.waiting(tokens) + max(self.working(tokens), self.scoring(tokens))

    def streamed(self, tokens: int, layers: int = 1) -> int:
        """The same, with this many layers on the device at a time."""
        return self.kept + self.waiting(tokens) + self.stage(tokens, layers)

    def stage(self, tokens: int, layers: int) -> int:
        return max(layers * self.layer + self.working(tokens), self.end + self.scoring(tokens))


def _pairs(model: PreTrainedModel, config: Any, device: torch.device) -> Pairs:
    """A fused kernel keeps nothing for a pair. Windows need masks, and caps need the scores."""
    heads = getattr(config, "num_attention_heads", 0)
    slides = any(getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    if knows_attention(model):
        has_scores = bool(getattr(config, "attn_logit_softcapping", None)) or makes_scores(device)
        in_blocks = 2 * BLOCK_SCORES // heads if slides or has_scores else 0
        scores = _BYTES_A_SCORE * (heads if has_scores else 1)
        return Pairs(0, scores, max(TREE_TOKENS**2, in_blocks))
    if heads and (model.config._attn_implementation == "eager" or makes_scores(device)):
        return Pairs(model.dtype.itemsize * (1 + slides), _BYTES_A_SCORE * heads)
    return Pairs(1, _BYTES_A_SCORE // 2) if slides else Pairs()


def _computed(layer: torch.nn.Module, config: Any, size: int) -> int:
    """The input and the output of each matrix that a token meets, as if all were kept."""
    packed = [each for each in layer.modules() if isinstance(each, Int4Linear)]
    values = sum(each.in_features + each.out_features for each in packed)
    for weight in {*layer.parameters()} - {p for each in packed for p in each.parameters()}:
        if weight.ndim == 2:
            values += sum(weight.shape)
        elif weight.ndim == 3 and 1 not in weight.shape:  # A matrix for each expert.
            values += sum(weight.shape[1:]) * getattr(config, "num_experts_per_tok", len(weight))
    convolutions = [each for each in layer.modules() if isinstance(each, torch.nn.Conv1d)]
    states = getattr(config, "state_size", None) or getattr(config, "mamba_d_state", 1)
    recurrent = sum(each.out_channels for each in convolutions) * states
    # Norms work in fp32.
    return values * size + 12 * int(config.hidden_size) + recurrent * _BYTES_A_RECURRENT_VALUE


def _expanded(model: PreTrainedModel, size: int) -> int:
    """The largest, with the byte that each of its values has on its way."""
    packed = (each for each in model.modules() if isinstance(each, Int4Linear))
    return max((each.in_features * each.out_features for each in packed), default=0) * (size + 1)


def enough_tokens(device: torch.device) -> int | None:
    """The size of a pass. On a CPU a larger one is no faster, and costs page faults."""
    return TREE_TOKENS if device.type == "cpu" else None
