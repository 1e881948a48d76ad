"""TOPLOC: commitments to final hidden states that survive rounding but not other weights.

A proof covers 32 tokens. It is 129 big-endian uint16: a modulus m, then the ascending coefficients
over GF(65497) of the polynomial through (flat index mod m, bf16 bits) of the 128 largest absolute
values. The bytes are those of the `toploc` package with `skip_prefill=True`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from node.protocol.tasks import CHUNK_TOKENS, PROOF_SIZE

__all__ = ["build_proofs"]

_TOP = PROOF_SIZE // 2 - 1
_PRIME = 65497
# A modulus makes two of 128 indices collide about one time in eight, so an honest search ends
# within a few tries. A small one would let a few points answer for every index.
_MIN_MODULUS = 60000
_MANTISSA_BITS = 7

_Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Distance:
    """How far a proof is from the checker's own top values. A wrong sign counts as an exponent."""

    exponent_mismatches: int
    mantissa_mean: float
    mantissa_median: float


def build_proofs(hidden: torch.Tensor) -> list[bytes]:
    """One proof for every 32 rows of `hidden`, which is `[tokens, width]`, and one for the rest."""
    if hidden.ndim != 2:
        raise ValueError(f"expected hidden states of shape [tokens, width], not {[*hidden.shape]}")
    return prove(hidden.split(CHUNK_TOKENS)) if hidden.numel() else []


def prove(chunks: Sequence[torch.Tensor]) -> list[bytes]:
    """A proof for each chunk. Many at once cost little more than one."""
    proofs = np.zeros((len(chunks), 1 + _TOP), dtype=">u2")
    for rows, indices, bits in _top_values(chunks):
        moduli = np.array([_modulus(row) for row in indices])
        proofs[rows, 0] = moduli
        proofs[rows, 1 : 1 + bits.shape[1]] = _interpolate(indices % moduli[:, None], bits)
    return [row.tobytes() for row in proofs]


def is_well_formed(proof: bytes) -> bool:
    return len(proof) == PROOF_SIZE and _MIN_MODULUS <= int.from_bytes(proof[:2]) <= _PRIME


def compare(chunks: Sequence[torch.Tensor], proofs: Sequence[bytes]) -> list[Distance]:
    """Measure each well-formed proof against the checker's own chunk."""
    table = np.frombuffer(b"".join(proofs), ">u2").reshape(len(chunks), 1 + _TOP).astype(np.int64)
    distances: dict[int, Distance] = {}
    for rows, indices, bits in _top_values(chunks):
        claimed = _evaluate(table[rows, 1:], indices % table[rows, :1])
        agree = claimed >> _MANTISSA_BITS == bits >> _MANTISSA_BITS
        for row, same, error in zip(rows, agree, np.abs(claimed - bits), strict=True):
            errors = np.sort(error[same]) if same.any() else np.array([1 << _MANTISSA_BITS])
            median = (errors[(len(errors) - 1) // 2] + errors[len(errors) // 2]) / 2
            distances[row] = Distance(int((~same).sum()), float(errors.mean()), float(median))
    return [distances[row] for row in range(len(chunks))]


def _top_values(chunks: Sequence[torch.Tensor]) -> list[tuple[list[int], _Ints, _Ints]]:
    """For each size of chunk: which chunks have it, their top indices, and the bits there."""
    by_size: dict[int, list[int]] = {}
    for row, chunk in enumerate(chunks):
        by_size.setdefault(chunk.numel(), []).append(row)
    tops = []
    for size, rows in by_size.items():
        # Devices break ties differently, and bf16 has many, so the choice is made on the CPU.
        flat = torch.stack([chunks[row].detach().flatten() for row in rows]).bfloat16().cpu()
        indices = flat.abs().topk(min(_TOP, size)).indices
        bits = flat.gather(1, indices).view(torch.int16).long() & 0xFFFF
        tops.append((rows, indices.numpy(), bits.numpy()))
    return tops


def _modulus(indices: _Ints) -> int:
    if indices.max() < _PRIME:
        return _PRIME
    return next(m for m in range(_PRIME, 0, -1) if len(np.unique(indices % m)) == len(indices))


@cache
def _inverses() -> _Ints:
    """x ** (p - 2) for every x, which is 1 / x by Fermat's little theorem."""
    result, power = np.ones(_PRIME, np.int64), np.arange(_PRIME)
    for bit in reversed(f"{_PRIME - 2:b}"):
        if bit == "1":
            result = result * power % _PRIME
        power = power * power % _PRIME
    return result


def _interpolate(xs: _Ints, ys: _Ints) -> _Ints:
    """Newton's divided differences, multiplied out into coefficients; a polynomial in each row."""
    xs, newton = xs.T.copy(), ys.T.copy()
    count = len(xs)
    for order in range(1, count):
        # A negative difference indexes from the end of the table, which is its residue.
        inverse = _inverses()[xs[order:] - xs[:-order]]
        newton[order:] = _reduce((newton[order:] - newton[order - 1 : -1]) * inverse)
    for order in range(count - 2, -1, -1):
        newton[order:-1] = _reduce(newton[order:-1] - xs[order] * newton[order + 1 :])
    return _reduce(newton.T)


def _evaluate(coefficients: _Ints, xs: _Ints) -> _Ints:
    values = np.zeros_like(xs)
    for coefficient in coefficients.T[::-1]:
        values = _reduce(values * xs + coefficient[:, None])
    return values


def _reduce(values: _Ints) -> _Ints:
    # NumPy vectorises division by a constant, but not `%`.
    return values - values // _PRIME * _PRIME
