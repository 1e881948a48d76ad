"""From a group's statistics to a judgement, and the limits that are built in."""

import math
from typing import Literal

from msgspec.structs import asdict, astuple, replace

from node.protocol.findings import Check, Finding, Judgement
from node.protocol.run import Precision
from node.protocol.thresholds import (
    MAX_STATISTIC,
    REFERENCE_TOKENS,
    Limits,
    Mean,
    Means,
    Statistics,
    Thresholds,
)

Level = Literal["noise", "gross"]

#: The statistics, in the order in which they are judged, and the check that each belongs to.
CHECKS = {
    "worst_margin": Check.SAMPLING,
    "mean_margin": Check.SAMPLING,
    "exponent_mismatches": Check.TOPLOC,
    "worst_mantissa": Check.TOPLOC,
    "mean_mantissa": Check.TOPLOC,
}
MARGINS = ("worst_margin", "mean_margin")
MEANS = Means.__struct_fields__
LEVELS: tuple[Level, Level] = ("noise", "gross")


def growth(tokens: int) -> float:
    """The worst of many tokens is worse than that of few, so its limit is multiplied by this."""
    return 1 + max(0.0, math.log10(tokens / REFERENCE_TOKENS)) / 4


def limit(thresholds: Thresholds, level: Level, statistic: str, tokens: int) -> float:
    most: float | Mean = getattr(getattr(thresholds, level), statistic)
    if isinstance(most, Mean):
        return most.bias + most.spread / math.sqrt(tokens)
    return most * growth(tokens)


def judge(statistics: Statistics, tokens: int, thresholds: Thresholds) -> Finding:
    measured = {name: float(value) for name, value in asdict(statistics).items()}
    levels: dict[Level, Judgement] = {"gross": "fraud", "noise": "inconclusive"}
    for level, judgement in levels.items():
        for name, check in CHECKS.items():
            most = limit(thresholds, level, name, tokens)
            if measured[name] > most:
                detail = f"{name.replace('_', ' ')} {measured[name]:.3g}, limit {most:.3g}"
                if thresholds.mixture:
                    return Finding("inconclusive", Check.ROUTING, detail, measured)
                return Finding(judgement, check, detail, measured)
    return Finding("accepted", statistics=measured)


def is_beyond_noise(finding: Finding) -> bool:
    """Whether a group has failed by its statistics, as an honest one from an unlike device may."""
    checks = (*CHECKS.values(), Check.ROUTING, Check.WITNESS)
    return finding.judgement != "accepted" and finding.check in checks


def statistics_of(finding: Finding) -> Statistics | None:
    """A finding's statistics, or None if it lacks some. One out of range counts as the worst."""
    given = finding.statistics
    if not CHECKS.keys() <= given.keys():
        return None
    bounded = {
        name: given[name] if 0 <= given[name] <= MAX_STATISTIC else MAX_STATISTIC for name in CHECKS
    }
    return Statistics(**bounded)


def at_temperature(thresholds: Thresholds, temperature: float) -> Thresholds:
    """Those for this temperature, from those for 1. A lower one magnifies the logits' errors."""
    factor = 1 / min(1.0, temperature or 1.0)

    def magnified(most: float | Mean) -> float | Mean:
        if isinstance(most, Mean):
            return Mean(most.bias * factor, most.spread * factor)
        return most * factor

    def scaled(limits: Limits) -> Limits:
        return replace(limits, **{name: magnified(getattr(limits, name)) for name in MARGINS})

    return replace(thresholds, noise=scaled(thresholds.noise), gross=scaled(thresholds.gross))


def contradiction(thresholds: Thresholds) -> str | None:
    """What is wrong with thresholds that a user wrote, if anything."""
    for name in CHECKS:
        noise, gross = (getattr(getattr(thresholds, level), name) for level in LEVELS)
        terms = [(noise, gross)]
        if name in MEANS:
            terms = list(zip(astuple(noise), astuple(gross), strict=True))
        if any(low > high for low, high in terms):
            return f"verification.thresholds.noise.{name} may not be above that in gross"
    return None


#: From the tightest to the loosest. `benchmarks/detection.py` measures these, and tests them.
PROFILES: dict[Precision, Thresholds] = {
    "fp32": Thresholds(
        Limits(8, 1.0, Mean(0.01, 0.32), 0.01, Mean(5e-6, 1.6e-4)),
        Limits(32, 8, Mean(0.25, 8), 0.5, Mean(0.001, 0.032)),
    ),
    "fp16": Thresholds(
        Limits(10, 1.5, Mean(0.35, 6), 0.12, Mean(8e-5, 0.004)),
        Limits(36, 8, Mean(1.2, 24), 1, Mean(0.002, 0.064)),
    ),
    "bf16": Thresholds(
        Limits(16, 5, Mean(2, 24), 1.0, Mean(0.003, 0.072)),
        Limits(48, 16, Mean(6, 112), 5, Mean(0.02, 0.48)),
    ),
}
