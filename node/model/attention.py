"""Our own attention, which a forward pass hands to every layer of a model that takes it.

That is how one model serves prefix trees, the decoder's cache and training, with no mask or cache
of the library's. Scores and their softmax are fp32 in every precision: Qwen2's keys have biases in
the hundreds, beside which a 16-bit score would lose the part that tells one token from another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from node.model.devices import lacks_bf16
from node.runtime.watchdog import report_progress

ATTENTION = "intellect_node"
# Where no fused kernel knows a rule, about this many scores are made at a time.
BLOCK_SCORES = 1 << 24
_MASK_ENTRIES = 1 << 20


@dataclass(frozen=True)
class Rule:
    """How a layer attends. A token sees itself and the `window` - 1 before it, or all of them."""

    layer: int
    scale: float
    window: int | None
    softcap: float | None

    def capped(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores


#: (rule, query, key, value) -> output. Each tensor is [1, heads, tokens, head width].
Attention = Callable[[Rule, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = Rule(module.layer_idx, scale, sliding_window, softcap)
    return attention(rule, query, key, value).transpose(1, 2), None


def _attend_as_the_library(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *more: Any,
    **named: Any,
) -> tuple[torch.Tensor, None]:
    """For the other architectures. The library would leave shared heads to torch, as they are.

    Only FlashAttention takes those. Where that cannot run, CUDA would make all the scores.
    """
    if query.is_cuda and (value.dtype == torch.float32 or lacks_bf16(query.device)):
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
        query, key, value = with_all_heads(query, key, value)
    return sdpa_attention_forward(module, query, key, value, *more, **named)


AttentionInterface.register(ATTENTION, _attend)
AttentionInterface.register("sdpa", _attend_as_the_library)


def makes_scores(device: torch.device) -> bool:
    """Whether torch's own attention holds a score for each pair of tokens there."""
    return device.type == "mps"


def with_all_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    # Not `enable_gqa`: with a mask, or in fp32, CUDA then falls back to a quadratic kernel.
    repeats = query.shape[1] // key.shape[1]
    return query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


def attend_in_tree(
    rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Attention within a prefix tree.

    `mask` lets each node see its ancestors and itself, so a row's sum tells its position.
    """
    if rule.window:
        positions = mask.sum(1)
        mask = mask & (positions[:, None] - positions < rule.window)
    return _attend_masked(rule, query, key, value, mask)


def attend_in_line(
    rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Attention over one sequence, in memory that does not grow as the square of its length.

    The queries may be those of only its last tokens.
    """
    length = key.shape[2]
    if earlier := length - query.shape[2]:
        if query.shape[2] * length > _MASK_ENTRIES:  # The fused kernels want a square.
            return attend_in_line(rule, pad(query, (0, 0, earlier, 0)), key, value)[:, :, earlier:]
        mask = _line_mask(earlier, 0, length, rule.window or length, query.device)
        return _attend_masked(rule, query, key, value, mask)
    window = min(rule.window or length, length)
    if window == length and not rule.softcap and not makes_scores(query.device):
        return _fused(rule, query, key, value, None)

    def block(
        start: int, stop: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        report_progress()
        first = max(0, start - window + 1)
        mask = _line_mask(start, first, stop, window, query.device)
        return _attend_masked(
            rule, query[:, :, start:stop], key[:, :, first:stop], value[:, :, first:stop], mask
        )

    size = max(1, min(max(window, 256), BLOCK_SCORES // (query.shape[1] * window)))
    spans = [(start, min(start + size, length)) for start in range(0, length, size)]
    if query.requires_grad and len(spans) > 1:  # The backward pass makes the scores again.
        outputs = [
            checkpoint(block, start, stop, query, key, value, use_reentrant=False)
            for start, stop in spans
        ]
    else:
        outputs = [block(start, stop, query, key, value) for start, stop in spans]
    return torch.cat(outputs, 2)


def _line_mask(
    start: int, first: int, stop: int, window: int, device: torch.device
) -> torch.Tensor:
    """For the queries from `start` and the keys from `first`, both up to `stop`."""
    places = torch.arange(first, stop, device=device)
    behind = places[start - first :, None] - places
    return (behind >= 0) & (behind < window)


def _attend_masked(
    rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    if not rule.softcap:
        return _fused(rule, query, key, value, mask)
    with torch.autocast(query.device.type, enabled=False):
        scores = rule.capped(query.float() * rule.scale @ key.float().mT)
        return (scores.masked_fill(~mask, -torch.inf).softmax(3) @ value.float()).to(value.dtype)


def _fused(
    rule: Rule,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    """torch's own attention. Without a mask it is causal."""
    if value.dtype == torch.bfloat16 and lacks_bf16(value.device):
        with torch.autocast("cuda", enabled=False):  # In bf16 it would make all the scores.
            return _fused(rule, query.float(), key.float(), value.float(), mask).bfloat16()
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=rule.scale
    )
