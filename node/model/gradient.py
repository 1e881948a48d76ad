"""An adapter's gradient as one vector, which daemons add up and compare. No torch."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

#: An adapter's weights, or their gradients: each flattened, in the order of their names.
Vector = NDArray[np.float32]
# With this many, a sketch gives a distance to about 2%.
_BUCKETS = 4096


@dataclass(frozen=True, eq=False)
class Gradient:
    """The sum over some samples. `sums` are those that `node.protocol.gradients.SUMS` names."""

    values: Vector
    sums: tuple[float, ...]

    @np.errstate(all="ignore")
    def __add__(self, other: "Gradient") -> "Gradient":
        sums = tuple(a + b for a, b in zip(self.sums, other.sums, strict=True))
        return Gradient(self.values + other.values, sums)

    @cached_property
    @np.errstate(all="ignore")
    def sketch(self) -> NDArray[np.float64]:
        """A count sketch, which keeps lengths and distances in a few kilobytes."""
        signed = np.pad(self.values, (0, -len(self.values) % _BUCKETS)).reshape(-1, _BUCKETS)
        signed *= _signs(len(signed))
        return np.asarray(signed.sum(0, dtype=np.float64))

    def sketched(self) -> "Gradient":
        """Itself, once its `sketch` is made. That reads all the values, so it suits a thread."""
        _ = self.sketch
        return self

    @property
    def norm(self) -> float:
        """About its length. It is not finite if any of its numbers is not."""
        return float(np.linalg.norm(self.sketch)) if math.isfinite(sum(self.sums)) else math.nan


@cache
def _signs(rows: int) -> NDArray[np.int8]:
    bits = np.random.default_rng(0).integers(0, 2, (rows, _BUCKETS), np.int8)
    return np.asarray(2 * bits - 1, np.int8)
