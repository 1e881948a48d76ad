"""How far a group is from a validator's own computation, and how far it may be."""

from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from node.protocol.fields import Fields

_Figure = Annotated[float, Meta(ge=0, le=1e6)]


class Figures(Fields, frozen=True):
    """How far a group is from the validator's own computation, or a bound on that.

    The first three are TOPLOC's, by chunk: exponent mismatches in the worst, and the mean mantissa
    error in the worst and over all. A margin is by how many nats a token lost its replayed draw.
    """

    exponent_mismatches: _Figure
    worst_mantissa: _Figure
    mean_mantissa: _Figure
    worst_margin: _Figure
    mean_margin: _Figure


class Mean(Fields, frozen=True):
    """A mean over n tokens may be `bias` + `spread` / √n. Length shrinks only the second term."""

    bias: _Figure
    spread: _Figure


class Means(Fields, frozen=True):
    mean_mantissa: Mean
    mean_margin: Mean


class MeanLimits(Fields, frozen=True):
    noise: Means
    gross: Means


class Thresholds(Fields, frozen=True):
    """Within `noise` a group is accepted, beyond `gross` it is fraud, in between inconclusive.

    The first release reads only those two. `means` takes the place of their limits on the means,
    and is never looser than they are, so a released node passes whatever today's would pass.
    """

    noise: Figures
    gross: Figures
    means: MeanLimits | UnsetType = UNSET
    #: The model is a mixture of experts, so no figure is held against anyone.
    mixture: bool | UnsetType = UNSET
