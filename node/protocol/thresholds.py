"""How far a group is from a validator's own computation, and how far it may be."""

from typing import Annotated

from msgspec import Meta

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


class Thresholds(Fields, frozen=True):
    """Within `noise` a group is accepted, beyond `gross` it is fraud, in between inconclusive."""

    noise: Figures
    gross: Figures
