"""Attention for one new token of each row, in torch's fused kernel for sequences of any length.

This is flash-decoding. A row's context is cut into splits that the GPU reads side by side, and
their results are weighted by their log-sum-exps. One more cut falls where the prompt ends, since
that lies elsewhere in the cache. The queries that share a head of keys count as one short sequence.
"""

from dataclasses import dataclass

import torch

from node.errors import cause_of

# The kernel gives a block of threads to each head of each split. This many fill any GPU.
_BLOCKS = 1024
_FEWEST_SPLITS = 2
_MOST_SPLITS = 32
# The kernel reads this many tokens at a time.
_TILE = 128
# Of the output's norm. Rounding to bf16 gives 0.004, and a wrong read about 1.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class Contexts:
    """For each row, where its two segments start in the cache, and its lengths, in tokens."""

    prompt_start: torch.Tensor
    added_start: torch.Tensor
    prompt_length: torch.Tensor
    length: torch.Tensor


class Splits:
    """What the layers with one window read in one step. Making it does not wait for the device."""

    def __init__(self, contexts: Contexts, window: int | None, heads: int, kv_heads: int) -> None:
        end = contexts.length[:, None]
        prompt = contexts.prompt_length[:, None]
        count = min(_MOST_SPLITS, max(_FEWEST_SPLITS, _BLOCKS // (len(end) * kv_heads)))
        first = (end - window).clamp(min=0) if window else torch.zeros_like(end)
        size = (end - first + (count * _TILE - 1)) // (count * _TILE) * _TILE
        even = first + size * torch.arange(count + 1, device=end.device)
        cuts = torch.cat((even, prompt), 1).clamp(first, end).sort(1).values
        lengths = cuts.diff(dim=1)
        # An empty split reads one token all the same, and its result gets no weight.
        positions = cuts[:, :-1].minimum(end - 1)
        starts = positions + torch.where(
            positions < prompt,
            contexts.prompt_start[:, None],
            contexts.added_start[:, None] - prompt,
        )
        self._bias = torch.where(lengths > 0, 0.0, -torch.inf)[:, :, None, None]
        self._lengths = lengths.clamp(min=1).flatten().int()
        self._key_starts = torch.nn.functional.pad(starts.flatten().int(), (0, 1))
        self._sharers = heads // kv_heads
        stop = len(self._key_starts) * self._sharers
        self._query_starts = torch.arange(
            0, stop, self._sharers, dtype=torch.int32, device=end.device
        )

    def attend(self, query: torch.Tensor, cache: torch.Tensor, scale: float) -> torch.Tensor:
        """`query` is `[rows, heads, head width]`, as the result is. `cache` is a layer's."""
        rows, splits = self._bias.shape[:2]
        _, tokens, kv_heads, width = cache.shape
        sharers = self._sharers
        queries = cache.new_empty(rows, splits, sharers, kv_heads, width)
        queries.copy_(query.unflatten(1, (kv_heads, sharers)).transpose(1, 2)[:, None])
        outputs, masses, *_ = torch.ops.aten._efficient_attention_forward(
            queries.view(1, -1, kv_heads, width),
            cache[:1],
            cache[1:],
            bias=None,
            cu_seqlens_q=self._query_starts,
            cu_seqlens_k=self._key_starts,
            max_seqlen_q=sharers,
            max_seqlen_k=tokens,
            dropout_p=0.0,
            custom_mask_type=0,
            compute_log_sumexp=True,
            scale=scale,
            seqlen_k=self._lengths,
        )
        weights = (masses[:, :, :sharers].unflatten(0, (rows, splits)) + self._bias).softmax(1)
        joined = (outputs.view_as(queries) * weights.mT[..., None]).sum(1)
        result = query.new_empty(rows, kv_heads, sharers, width).copy_(joined.transpose(1, 2))
        return result.flatten(1, 2)


def kernel_problem(
    heads: int, kv_heads: int, width: int, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Why the kernel cannot serve heads of this shape on this device, if it cannot.

    It is tried against plain attention, since torch does not promise that it stays as it is.
    """
    generator = torch.Generator().manual_seed(0)
    cache = torch.randn(2, 400, kv_heads, width, generator=generator).to(dtype)
    query = torch.randn(2, heads, width, generator=generator).to(dtype)
    contexts = Contexts(*torch.tensor([(390, 390), (9, 3), (5, 5), (305, 6)], device=device))
    seen = ([*range(390, 395), *range(9, 309)], [*range(390, 395), 3])
    try:
        splits = Splits(contexts, None, heads, kv_heads)
        outputs = splits.attend(query.to(device), cache.to(device), width**-0.5).cpu()
    except RuntimeError as error:
        return cause_of(error).partition("\n")[0]
    for output, own, places in zip(outputs, query, seen, strict=True):
        keys, values = cache[:, places].transpose(1, 2).float()
        scores = own.float().unflatten(0, (kv_heads, -1)) @ keys.mT * width**-0.5
        expected = (scores.softmax(2) @ values).flatten(0, 1)
        if not (output - expected).norm() <= _TOLERANCE * expected.norm():
            return "its result differs from plain attention's"
    return None
