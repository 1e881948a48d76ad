"""How a gradient job's samples, an adapter and its gradient travel. No torch."""

from collections.abc import Sequence

import numpy as np

from node.errors import Refused
from node.model.gradient import Vector
from node.protocol.fields import decode, encode
from node.protocol.gradients import MAX_PIECES, PIECE_SIZE, WeightedSample
from node.protocol.manifest import Dtype
from node.protocol.run import Recipe
from node.transfer.codecs.shard import pack, unpack

# A packed piece has the length of each of its planes too.
MAX_PIECE_SIZE = PIECE_SIZE + 16
_BF16_NAN = 0x7FC0


class GradientFiles:
    """Writes and reads those of one run. The simulator has one whose files only have their sizes.

    Where the run computes in 16 bits, vectors travel in bf16, which adds far less error than that
    has made already. A run in fp32 sends them as they are.
    """

    def __init__(self, recipe: Recipe) -> None:
        #: Whether vectors keep more bits than a published adapter has.
        self.is_exact = recipe.precision == "fp32"
        self._dtype: Dtype = "F32" if self.is_exact else "BF16"
        size = recipe.trained_parameters * (4 if self.is_exact else 2)
        #: How many pieces a vector has.
        self.pieces = -(-size // PIECE_SIZE)
        self._last_size = size - (self.pieces - 1) * PIECE_SIZE
        #: Whether the run has gradient jobs. A whole model's gradient is too large for a home line.
        self.can_travel = bool(recipe.lora) and self.pieces <= MAX_PIECES

    def write_samples(self, samples: Sequence[WeightedSample]) -> bytes:
        return encode(samples)

    def read_samples(self, file: bytes) -> Sequence[WeightedSample]:
        return decode(file, list[WeightedSample])

    def write_vector(self, values: Vector) -> list[bytes]:
        data = (values.astype("<f4") if self.is_exact else _in_bf16(values)).tobytes()
        starts = range(0, len(data), PIECE_SIZE)
        return [pack(data[start : start + PIECE_SIZE], self._dtype) for start in starts]

    def read_vector(self, pieces: Sequence[bytes]) -> Vector:
        """Raises `Refused` unless they hold one number for each of the adapter's parameters."""
        if len(pieces) != self.pieces:
            raise Refused("malformed", f"{len(pieces)} pieces in place of {self.pieces}")
        sizes = [*[PIECE_SIZE] * (self.pieces - 1), self._last_size]
        data = bytearray()
        for piece, size in zip(pieces, sizes, strict=True):
            data += unpack(piece, size, self._dtype)
        if self.is_exact:
            return np.frombuffer(data, "<f4")
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)


def _in_bf16(values: Vector) -> np.ndarray:
    """Rounds to the nearest, and a tie to the even one, as torch does."""
    bits = values.view(np.uint32)
    rounded = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2")
    rounded[np.isnan(values)] = _BF16_NAN  # Rounding could carry one over into a zero.
    return rounded
