"""From a group's figures to a judgement, and from honest figures to thresholds."""

import math
from collections.abc import Sequence

from msgspec.structs import asdict

from node.protocol.pool import Finding, Judgement
from node.protocol.run import Precision
from node.protocol.thresholds import Figures, Thresholds

#: Thresholds are stated for a group of this many completion tokens.
REFERENCE_TOKENS = 1024

# `benchmarks/detection.py` calibrates these and tests them on other seeds.
PROFILES: dict[Precision, Thresholds] = {
    "fp32": Thresholds(Figures(8, 1.0, 0.02, 0.01, 1e-5), Figures(32, 8, 0.5, 0.5, 0.002)),
    "fp16": Thresholds(Figures(10, 1.5, 0.5, 0.12, 2e-4), Figures(36, 8, 2, 1, 0.004)),
    "bf16": Thresholds(Figures(16, 5, 2.2, 1.0, 0.0045), Figures(48, 16, 7, 5, 0.03)),
}
# What a calibration cannot go below: a few rounding flips that its sample happened not to hold.
_FLOORS = PROFILES["fp32"]
_NOISE_HEADROOM, _GROSS_HEADROOM = 1.5, 5.0
# The figures, in the order in which they are judged, and the check that each belongs to.
_CHECKS = {
    "worst_margin": "sampling",
    "mean_margin": "sampling",
    "exponent_mismatches": "toploc",
    "worst_mantissa": "toploc",
    "mean_mantissa": "toploc",
}


def allowance(figure: str, tokens: int) -> float:
    """What a threshold is multiplied by for a group of this length.

    A mean is noisier over few tokens, and the worst of many tokens is worse than that of few.
    """
    if figure.startswith("mean"):
        return (1 + math.sqrt(REFERENCE_TOKENS / tokens)) / 2
    return 1 + max(0.0, math.log10(tokens / REFERENCE_TOKENS)) / 4


def judge(figures: Figures, tokens: int, thresholds: Thresholds) -> Finding:
    measured = {name: float(value) for name, value in asdict(figures).items()}
    levels: dict[Judgement, Figures] = {"fraud": thresholds.gross, "inconclusive": thresholds.noise}
    for judgement, limits in levels.items():
        for name, check in _CHECKS.items():
            if measured[name] > (limit := getattr(limits, name) * allowance(name, tokens)):
                detail = f"{name.replace('_', ' ')} {measured[name]:.3g}, limit {limit:.3g}"
                return Finding(judgement, check, detail, measured)
    return Finding("accepted", figures=measured)


def worst_of(honest: Sequence[tuple[Figures, int]]) -> Figures:
    """Over groups and their lengths, each figure scaled to the reference length."""
    return Figures(
        **{
            name: max(getattr(figures, name) / allowance(name, n) for figures, n in honest)
            for name in _CHECKS
        }
    )


def suggest(honest: Sequence[tuple[Figures, int]]) -> Thresholds:
    worst = asdict(worst_of(honest))

    def above(floors: Figures, headroom: float) -> Figures:
        limits = {name: max(getattr(floors, name), headroom * worst[name]) for name in worst}
        return Figures(**{name: float(f"{limit:.2g}") for name, limit in limits.items()})

    return Thresholds(above(_FLOORS.noise, _NOISE_HEADROOM), above(_FLOORS.gross, _GROSS_HEADROOM))
