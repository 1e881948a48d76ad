"""How far a group is from a validator's own computation, and how far it may be."""

import math
from typing import Annotated

from msgspec import Meta
from msgspec.structs import force_setattr, replace

from node.protocol.fields import Fields

MAX_STATISTIC = 1e6
#: The limits on a group's worst cases are stated for this many completion tokens.
REFERENCE_TOKENS = 1024
_Statistic = Annotated[float, Meta(ge=0, le=MAX_STATISTIC)]


class Statistics(Fields, frozen=True):
    """How far a group is from the validator's own computation.

    The first three are TOPLOC's, by chunk: exponent mismatches in the worst, and the mean mantissa
    error in the worst and over all. A margin is by how many nats a token lost its replayed draw.
    """

    exponent_mismatches: _Statistic
    worst_mantissa: _Statistic
    mean_mantissa: _Statistic
    worst_margin: _Statistic
    mean_margin: _Statistic


class Mean(Fields, frozen=True):
    """A limit on a mean over n tokens: `bias` + `spread` / √n. Length shrinks only the second."""

    bias: _Statistic
    spread: _Statistic


class Means(Fields, frozen=True):
    """The statistics that are means, each as its bias and its spread."""

    mean_mantissa: Mean
    mean_margin: Mean


class Limits(Fields, frozen=True):
    """The most that each of a group's `Statistics` may be. Once decoded, a mean is a `Mean`."""

    exponent_mismatches: _Statistic
    worst_mantissa: _Statistic
    mean_mantissa: Mean | _Statistic
    worst_margin: _Statistic
    mean_margin: Mean | _Statistic


class _MeansApart(Fields, frozen=True):
    noise: Means
    gross: Means


class Thresholds(Fields, frozen=True, omit_defaults=True):
    """The limits that a group is judged by.

    Within `noise` it is accepted, beyond `gross` it is fraud, and in between inconclusive.

    Stored accusations, heads and configs may state a mean as one number, or in the table `means`.
    Both are turned into the same limit as a `Mean` here, so no other code meets them.
    """

    noise: Limits
    gross: Limits
    #: The model is a mixture of experts, so no statistic is held against anyone.
    mixture: bool = False
    means: _MeansApart | None = None

    def __post_init__(self) -> None:
        for level in ("noise", "gross"):
            limits = getattr(self, level)
            stated = getattr(self.means, level) if self.means else limits
            means = {name: _as_mean(getattr(stated, name)) for name in Means.__struct_fields__}
            force_setattr(self, level, replace(limits, **means))
        force_setattr(self, "means", None)


def _as_mean(stated: Mean | float) -> Mean:
    """One number is the limit at the reference length, of which half is bias."""
    if isinstance(stated, Mean):
        return stated
    return Mean(stated / 2, min(MAX_STATISTIC, stated / 2 * math.sqrt(REFERENCE_TOKENS)))
