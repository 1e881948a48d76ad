"""Log-probabilities and entropies from a plain head, a block of the vocabulary at a time.

Slices of tokens would each read the whole head, and each make a gradient of its whole size. A block
meets all the tokens at once, so its weights are read, and their gradient is written, only once.
"""

from collections.abc import Iterator
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from node.model.loading import knows_attention
from node.model.memory.footprint import logits_at_once
from node.model.products import multiply
from node.runtime.watchdog import report_progress

# Of the architectures that take our attention, these scale or cap their logits.
_NOT_PLAIN = ("gemma2", "gemma3_text", "granite")


def has_plain_head(model: PreTrainedModel) -> bool:
    """Whether its logits are the product of the hidden state and one matrix, and nothing more."""
    return knows_attention(model) and model.config.model_type not in _NOT_PLAIN


def plain_scores(
    model: PreTrainedModel,
    hidden: torch.Tensor,
    rows: torch.Tensor,
    tokens: torch.Tensor,
    temperature: float,
) -> torch.Tensor:
    """Each token's log-probability and entropy, as `Prefill.scores` gives them."""
    weight = model.get_output_embeddings().weight
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        scores = cast(Any, _Scores).apply(hidden.to(dtype), weight, rows, tokens, temperature)
        return cast(torch.Tensor, scores)


class _Scores(torch.autograd.Function):
    """Log-probabilities and entropies, whose backward pass makes each block's logits again."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        rows: torch.Tensor,
        tokens: torch.Tensor,
        temperature: float,
    ) -> torch.Tensor:
        picked = torch.zeros(len(tokens), device=hidden.device)
        masses = []
        means = []
        for block, _, logits in _blocks(hidden, weight, temperature):
            is_inside, columns = _places(tokens, block)
            picked = torch.where(is_inside, logits[rows, columns], picked)
            top = logits.amax(1)
            shares = logits.sub_(top[:, None]).exp()
            total = shares.sum(1)
            masses.append(top + total.log())
            means.append(top + shares.mul_(logits).sum(1) / total)
        each = torch.stack(masses)
        mass = each.logsumexp(0)
        entropy = ((each - mass).exp() * (mass - torch.stack(means))).sum(0)
        context.save_for_backward(hidden, weight, rows, tokens, mass, entropy)
        context.temperature = temperature
        return torch.stack((picked - mass[rows], entropy[rows]))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """By a logit, a token's log p changes by [it is the token] - p, and H by -p (log p + H)."""
        hidden, weight, rows, tokens, mass, entropy = context.saved_tensors
        by_token = gradients[0] / context.temperature
        of_logs, of_entropy = mass.new_zeros(2, len(mass)).index_add_(1, rows, -by_token)[..., None]
        offset = of_logs + of_entropy * entropy[:, None]
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if context.needs_input_grad[1] else None
        for block, matrix, logits in _blocks(hidden, weight, context.temperature):
            is_inside, columns = _places(tokens, block)
            shares = logits.sub_(mass[:, None]).exp()
            slopes = torch.addcmul(offset, of_entropy, logits, out=logits).mul_(shares)
            slopes.index_put_((rows, columns), by_token[0] * is_inside, accumulate=True)
            slopes = slopes.to(hidden.dtype)
            to_hidden += multiply(slopes, matrix.T)
            if to_weight is not None:
                to_weight[block] = multiply(slopes.T, hidden.T)
        return to_hidden.to(hidden.dtype), to_weight, None, None, None


def _blocks(
    hidden: torch.Tensor, weight: torch.Tensor, temperature: float
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Each one's place in the vocabulary, its weights, and its logits in fp32."""
    size = max(1, logits_at_once(hidden.device) // max(hidden.shape))
    for start in range(0, len(weight), size):
        report_progress()
        block = slice(start, min(start + size, len(weight)))
        matrix = weight[block].to(hidden.dtype)
        logits = multiply(hidden, matrix).float()
        yield block, matrix, logits if temperature == 1 else logits.div_(temperature)


def _places(tokens: torch.Tensor, block: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether each token is in the block, and its column there. Any other gets a valid one."""
    nearest = tokens.clamp(block.start, block.stop - 1)
    return nearest == tokens, nearest - block.start
