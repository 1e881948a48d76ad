"""The bytes of a TOPLOC proof, and their distance from a checker's own values. NumPy alone.

A proof is 129 big-endian uint16: a modulus m, then the ascending coefficients over GF(65497) of
the polynomial through (flat index mod m, bf16 bits) of a chunk's 128 largest absolute values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from node.protocol.tasks import PROOF_SIZE

TOP = PROOF_SIZE // 2 - 1
_PRIME = 65497
# A modulus makes two of 128 indices collide about one time in eight, so an honest search ends
# within a few tries. A small one would let a few points answer for every index.
_MIN_MODULUS = 60000
_MANTISSA_BITS = 7

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Distance:
    """How far a proof is from the checker's own top values. A wrong sign counts as an exponent."""

    exponent_mismatches: int
    mantissa_mean: float
    mantissa_median: float


@dataclass(frozen=True)
class Witness:
    """A chunk's top values in the open: their flat indices, and their bf16 bits."""

    indices: Ints
    bits: Ints


def encode(indices: Ints, bits: Ints) -> list[bytes]:
    """A proof for each row. Many at once cost little more than one."""
    moduli = np.array([_modulus(row) for row in indices])
    proofs = np.zeros((len(indices), 1 + TOP), dtype=">u2")
    proofs[:, 0] = moduli
    proofs[:, 1 : 1 + bits.shape[1]] = _interpolate(indices % moduli[:, None], bits)
    return [row.tobytes() for row in proofs]


def is_well_formed(proof: bytes) -> bool:
    return len(proof) == PROOF_SIZE and _MIN_MODULUS <= int.from_bytes(proof[:2]) <= _PRIME


def distances(indices: Ints, bits: Ints, proofs: Sequence[bytes]) -> list[Distance]:
    """Measure each well-formed proof against its row of the checker's indices and bits."""
    table = np.frombuffer(b"".join(proofs), ">u2").reshape(len(indices), 1 + TOP).astype(np.int64)
    claimed = _evaluate(table[:, 1:], indices % table[:, :1])
    return list(map(_distance, claimed, bits))


def pack_witness(indices: Ints, bits: Ints) -> bytes:
    """The indices as uint32, then the bits as uint16."""
    return indices.astype(">u4").tobytes() + bits.astype(">u2").tobytes()


def read_witness(witness: bytes, count: int) -> Witness | None:
    """The witness in these bytes, or None unless it names exactly `count` different places."""
    if len(witness) != 6 * count:
        return None
    indices = np.frombuffer(witness[: 4 * count], ">u4").astype(np.int64)
    bits = np.frombuffer(witness[4 * count :], ">u2").astype(np.int64)
    return Witness(indices, bits) if len(np.unique(indices)) == count else None


def distance_from_proof(witness: Witness, proof: bytes) -> Distance:
    return distances(witness.indices[None], witness.bits[None], [proof])[0]


def distance_between(claimed: Witness, own: Witness) -> Distance:
    """A place that `claimed` lacks is a mismatch, as it is for a proof, so one threshold fits."""
    values = dict(zip(claimed.indices.tolist(), claimed.bits.tolist(), strict=True))
    return _distance(np.array([values.get(place, -1) for place in own.indices.tolist()]), own.bits)


def _distance(claimed: Ints, own: Ints) -> Distance:
    same = claimed >> _MANTISSA_BITS == own >> _MANTISSA_BITS
    errors = np.sort(np.abs(claimed - own)[same]) if same.any() else np.array([1 << _MANTISSA_BITS])
    median = (errors[(len(errors) - 1) // 2] + errors[len(errors) // 2]) / 2
    return Distance(int((~same).sum()), float(errors.mean()), float(median))


def _modulus(indices: Ints) -> int:
    if indices.max() < _PRIME:
        return _PRIME
    return next(m for m in range(_PRIME, 0, -1) if len(np.unique(indices % m)) == len(indices))


@cache
def _inverses() -> Ints:
    """x ** (p - 2) for every x, which is 1 / x by Fermat's little theorem."""
    result = np.ones(_PRIME, np.int64)
    power = np.arange(_PRIME)
    for bit in reversed(f"{_PRIME - 2:b}"):
        if bit == "1":
            result = result * power % _PRIME
        power = power * power % _PRIME
    return result


def _interpolate(xs: Ints, ys: Ints) -> Ints:
    """Newton's divided differences, multiplied out into coefficients; a polynomial in each row."""
    xs = xs.T.copy()
    newton = ys.T.copy()
    count = len(xs)
    for order in range(1, count):
        # A negative difference indexes from the end of the table, which is its residue.
        inverse = _inverses()[xs[order:] - xs[:-order]]
        newton[order:] = _reduce((newton[order:] - newton[order - 1 : -1]) * inverse)
    for order in range(count - 2, -1, -1):
        newton[order:-1] = _reduce(newton[order:-1] - xs[order] * newton[order + 1 :])
    return _reduce(newton.T)


def _evaluate(coefficients: Ints, xs: Ints) -> Ints:
    values = np.zeros_like(xs)
    for coefficient in coefficients.T[::-1]:
        values = _reduce(values * xs + coefficient[:, None])
    return values


def _reduce(values: Ints) -> Ints:
    # NumPy vectorises division by a constant, but not `%`.
    return values - values // _PRIME * _PRIME
