"""From the statistics of honest groups to thresholds. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from node.proof.thresholds import CHECKS, LEVELS, MEANS, PROFILES, growth
from node.protocol.run import Precision
from node.protocol.thresholds import MAX_STATISTIC, Limits, Mean, Means, Statistics, Thresholds

#: Groups' statistics, each with its count of tokens.
Honest = Sequence[tuple[Statistics, int]]

# How much more than the measured rounding error each level allows.
_HEADROOM = {"noise": 1.5, "gross": 5.0}
# More headroom for the statistics with long tails, whose worst a short calibration does not meet.
# A margin shows only where a draw flips, so its worst is that of a few dozen tokens at most.
_TAILS = {"worst_margin": 3.5, "worst_mantissa": 1.5}
# `noise` lies this many deviations above the bias, before its headroom.
_DEVIATIONS = 3
# A sample may happen to hold no flipped draw, so a limit on the mean margin makes room for one
# draw of the worst margin that is allowed: in the whole sample, and in any group of this length.
_ROOM_FOR_A_FLIP = 256
# For the same reason, a calibration never goes below the profile of the next finer precision.
_FLOORS: dict[Precision, Precision] = {"fp32": "fp32", "fp16": "fp32", "bf16": "fp16"}


@dataclass(frozen=True)
class CalibrationSample:
    """What a calibration has seen. Only a mixture of experts has `rerouted`.

    Those are the same groups, checked in bf16 so that many tokens change their experts. A long
    group holds such a token even where they are too rare for `honest` to show one.
    """

    precision: Precision
    honest: Honest
    rerouted: Honest = ()


def worst_of(honest: Honest) -> Statistics:
    """The largest of each statistic. Those of worst cases are scaled to the reference length."""
    worst = {}
    for name in CHECKS:
        worst[name] = max(
            getattr(statistics, name) / (1 if name in MEANS else growth(tokens))
            for statistics, tokens in honest
        )
    return Statistics(**worst)


def means_of(honest: Honest) -> Means:
    """Each mean over all the tokens, and the standard deviation of a group's, times √n."""
    lengths = [tokens for _, tokens in honest]

    def fit(values: list[float]) -> Mean:
        bias = fmean(values, lengths)
        squares = sum(n * (each - bias) ** 2 for each, n in zip(values, lengths, strict=True))
        return Mean(bias, math.sqrt(squares / max(1, len(values) - 1)))

    return Means(**{name: fit([getattr(each, name) for each, _ in honest]) for name in MEANS})


def suggest(sample: CalibrationSample) -> Thresholds:
    noise, gross = (_limits(sample, _HEADROOM[level]) for level in LEVELS)
    found = Thresholds(noise, gross, bool(sample.rerouted))
    return widest(found, PROFILES[_FLOORS[sample.precision]])


def widest(*several: Thresholds) -> Thresholds:
    """Thresholds that allow whatever any of these does."""

    def larger(values: list[Any]) -> Any:
        if isinstance(values[0], Mean):
            return Mean(max(each.bias for each in values), max(each.spread for each in values))
        return max(values)

    def joined(level: list[Limits]) -> Limits:
        return Limits(**{name: larger([getattr(each, name) for each in level]) for name in CHECKS})

    noise, gross = (joined([getattr(each, level) for each in several]) for level in LEVELS)
    return Thresholds(noise, gross, any(each.mixture for each in several))


def _limits(sample: CalibrationSample, headroom: float) -> Limits:
    honest = sample.honest
    worst = worst_of([*sample.honest, *sample.rerouted])
    worst = replace(worst, **{name: more * getattr(worst, name) for name, more in _TAILS.items()})
    limits: dict[str, Any] = {name: _rounded(headroom * getattr(worst, name)) for name in CHECKS}
    means = means_of(honest)
    total = sum(tokens for _, tokens in honest)
    for name in MEANS:
        measured: Mean = getattr(means, name)
        bias = measured.bias + 2 * measured.spread / math.sqrt(total)
        beyond = max((getattr(each, name) - bias) * math.sqrt(n) for each, n in honest)
        bias = headroom * bias
        spread = headroom * max(_DEVIATIONS * measured.spread, beyond)
        if name == "mean_margin":
            flip = headroom * worst.worst_margin
            # Twice the error flips twice as many draws, each by twice as much.
            bias = headroom * bias + flip / total
            spread = max(spread, flip / math.sqrt(_ROOM_FOR_A_FLIP))
        limits[name] = Mean(_rounded(bias), _rounded(spread))
    return Limits(**limits)


def _rounded(limit: float) -> float:
    """To two digits, and within a statistic's bound."""
    return min(float(f"{limit:.2g}"), MAX_STATISTIC)
