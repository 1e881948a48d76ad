"""TOPLOC: commitments to final hidden states that survive rounding but not other weights.

A proof covers the 128 largest values in the hidden states of 32 tokens. The bytes, which
`node.proof.polynomial` makes, are those of the `toploc` package with `skip_prefill=True`.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from node.proof import polynomial
from node.proof.polynomial import Distance, Ints
from node.protocol.tasks import CHUNK_TOKENS

__all__ = ["build_proofs"]

T = TypeVar("T")

# Bounds the copy of the chunks that is made at a time.
_VALUES_AT_ONCE = 1 << 24


def build_proofs(hidden: torch.Tensor) -> list[bytes]:
    """One proof for every 32 rows of `hidden`, which is `[tokens, width]`, and one for the rest."""
    if hidden.ndim != 2:
        raise ValueError(
            f"expected hidden states of shape [tokens, width], not {list(hidden.shape)}"
        )
    return prove(hidden.split(CHUNK_TOKENS)) if hidden.numel() else []


def prove(chunks: Sequence[torch.Tensor]) -> list[bytes]:
    return _with_top_values(chunks, lambda _, indices, bits: polynomial.encode(indices, bits))


def compare(chunks: Sequence[torch.Tensor], proofs: Sequence[bytes]) -> list[Distance]:
    """Measure each well-formed proof against the checker's own chunk."""
    if len(chunks) != len(proofs):
        raise ValueError(f"{len(proofs)} proofs for {len(chunks)} chunks")

    def measure(rows: list[int], indices: Ints, bits: Ints) -> list[Distance]:
        return polynomial.distances(indices, bits, [proofs[row] for row in rows])

    return _with_top_values(chunks, measure)


def witnesses(chunks: Sequence[torch.Tensor]) -> list[bytes]:
    """A validator's own top values, which show that it did the prefill, or check another's."""

    def pack(_: list[int], indices: Ints, bits: Ints) -> list[bytes]:
        return list(map(polynomial.pack_witness, indices, bits))

    return _with_top_values(chunks, pack)


def _with_top_values(
    chunks: Sequence[torch.Tensor], use: Callable[[list[int], Ints, Ints], list[T]]
) -> list[T]:
    """A result for each chunk, made by `use` for many at once.

    `use` gets the numbers of some chunks, their top indices, and the bf16 bits there.
    """
    by_size: dict[int, list[int]] = {}
    for row, chunk in enumerate(chunks):
        by_size.setdefault(chunk.numel(), []).append(row)
    by_count: dict[int, list[tuple[list[int], torch.Tensor, torch.Tensor]]] = {}
    for size, alike in by_size.items():
        many = max(1, _VALUES_AT_ONCE // size)
        count = min(polynomial.TOP, size)
        for rows in (alike[start : start + many] for start in range(0, len(alike), many)):
            # Devices break ties differently, and bf16 has many, so the choice is made on the CPU.
            flat = torch.stack([chunks[row].detach().flatten() for row in rows]).bfloat16().cpu()
            indices = flat.abs().topk(count).indices
            bits = flat.gather(1, indices).view(torch.int16).long() & 0xFFFF
            by_count.setdefault(count, []).append((rows, indices, bits))
    results: dict[int, T] = {}
    for parts in by_count.values():
        rows = [row for some, _, _ in parts for row in some]
        indices = torch.cat([some for _, some, _ in parts])
        bits = torch.cat([some for _, _, some in parts])
        results.update(zip(rows, use(rows, indices.numpy(), bits.numpy()), strict=True))
    return [results[row] for row in range(len(chunks))]
