"""From a group's figures to a judgement, and the limits that are built in."""

import math
from typing import Literal

from msgspec.structs import asdict, replace

from node.protocol.pool import Finding, Judgement
from node.protocol.run import Precision
from node.protocol.thresholds import Figures, Mean, MeanLimits, Means, Thresholds

Level = Literal["noise", "gross"]

#: `Thresholds.noise` and `gross` are stated for a group of this many completion tokens.
REFERENCE_TOKENS = 1024
#: The check of a group that is dropped because a mixture's figures are out. It blames nobody:
#: rounding can send a token to another expert, and no figure bounds what follows from that.
ROUTING = "routing"
#: The figures, in the order in which they are judged, and the check that each belongs to.
CHECKS = {
    "worst_margin": "sampling",
    "mean_margin": "sampling",
    "exponent_mismatches": "toploc",
    "worst_mantissa": "toploc",
    "mean_mantissa": "toploc",
}
MARGINS = ("worst_margin", "mean_margin")
MEANS = Means.__struct_fields__
LEVELS: tuple[Level, Level] = ("noise", "gross")

#: The limits of one level, by figure.
Limits = dict[str, float | Mean]


def allowance(figure: str, tokens: int) -> float:
    """What a figure of `noise` or `gross` is multiplied by for a group of this length.

    The worst of many tokens is worse than that of few. For a mean this is the first release's
    formula, by which its nodes and its stored evidence go: it takes half of the limit for bias.
    """
    if figure in MEANS:
        return (1 + math.sqrt(REFERENCE_TOKENS / tokens)) / 2
    return 1 + max(0.0, math.log10(tokens / REFERENCE_TOKENS)) / 4


def released_limit(thresholds: Thresholds, level: Level, figure: str, tokens: int) -> float:
    return float(getattr(getattr(thresholds, level), figure)) * allowance(figure, tokens)


def limit(thresholds: Thresholds, level: Level, figure: str, tokens: int) -> float:
    if not thresholds.means or figure not in MEANS:
        return released_limit(thresholds, level, figure, tokens)
    mean: Mean = getattr(getattr(thresholds.means, level), figure)
    return mean.bias + mean.spread / math.sqrt(tokens)


def judge(figures: Figures, tokens: int, thresholds: Thresholds) -> Finding:
    measured = {name: float(value) for name, value in asdict(figures).items()}
    levels: dict[Level, Judgement] = {"gross": "fraud", "noise": "inconclusive"}
    for level, judgement in levels.items():
        for name, check in CHECKS.items():
            if measured[name] > (most := limit(thresholds, level, name, tokens)):
                detail = f"{name.replace('_', ' ')} {measured[name]:.3g}, limit {most:.3g}"
                if thresholds.mixture:
                    return Finding("inconclusive", ROUTING, detail, measured)
                return Finding(judgement, check, detail, measured)
    return Finding("accepted", figures=measured)


def covering(mean: Mean) -> float:
    """The least figure that allows as much as this at every length, by `allowance`."""
    return 2 * max(mean.bias, mean.spread / math.sqrt(REFERENCE_TOKENS))


def limits_of(thresholds: Thresholds, level: Level) -> Limits:
    limits: Limits = asdict(getattr(thresholds, level))
    if thresholds.means:
        return limits | asdict(getattr(thresholds.means, level))
    halves = {name: getattr(getattr(thresholds, level), name) / 2 for name in MEANS}
    return limits | {n: Mean(h, h * math.sqrt(REFERENCE_TOKENS)) for n, h in halves.items()}


def thresholds_from(noise: Limits, gross: Limits) -> Thresholds:
    def released(limits: Limits) -> Figures:
        return Figures(**{n: covering(v) if isinstance(v, Mean) else v for n, v in limits.items()})

    def means(limits: Limits) -> Means:
        return Means(**{name: each for name, each in limits.items() if isinstance(each, Mean)})

    return Thresholds(released(noise), released(gross), MeanLimits(means(noise), means(gross)))


def at_temperature(thresholds: Thresholds, temperature: float) -> Thresholds:
    """From those for a temperature of 1. A lower one magnifies the logits, and their errors too."""
    factor = 1 / min(1.0, temperature or 1.0)

    def scaled(level: Level) -> Limits:
        limits = limits_of(thresholds, level)
        for name in MARGINS:
            if isinstance(each := limits[name], Mean):
                limits[name] = Mean(each.bias * factor, each.spread * factor)
            else:
                limits[name] = each * factor
        return limits

    return replace(thresholds_from(*map(scaled, LEVELS)), mixture=thresholds.mixture)


def contradiction(thresholds: Thresholds) -> str | None:
    """What is wrong with thresholds that a user wrote, if anything."""
    for name in CHECKS:
        noise, gross = (getattr(getattr(thresholds, level), name) for level in LEVELS)
        if noise > gross:
            return "no figure in verification.thresholds.noise may be above that in gross"
    for name in MEANS if thresholds.means else ():
        noise, gross = (getattr(getattr(thresholds.means, level), name) for level in LEVELS)
        if noise.bias > gross.bias or noise.spread > gross.spread:
            return "no term in verification.thresholds.means.noise may be above that in gross"
        for level, mean in zip(LEVELS, (noise, gross), strict=True):
            if getattr(getattr(thresholds, level), name) < covering(mean):
                return (
                    f"verification.thresholds.{level}.{name} must be at least {covering(mean)}, "
                    "or nodes of the first release would be stricter than thresholds.means"
                )
    return None


def _profile(*levels: tuple[float | Mean, ...]) -> Thresholds:
    """`noise` and then `gross`, each in the order of the fields of `Figures`."""
    names = Figures.__struct_fields__
    return thresholds_from(*(dict(zip(names, level, strict=True)) for level in levels))


#: From the tightest to the loosest. `benchmarks/detection.py` measures these, and tests them.
PROFILES: dict[Precision, Thresholds] = {
    "fp32": _profile(
        (8, 1.0, Mean(0.01, 0.32), 0.01, Mean(5e-6, 1.6e-4)),
        (32, 8, Mean(0.25, 8), 0.5, Mean(0.001, 0.032)),
    ),
    "fp16": _profile(
        (10, 1.5, Mean(0.35, 6), 0.12, Mean(8e-5, 0.004)),
        (36, 8, Mean(1.2, 24), 1, Mean(0.002, 0.064)),
    ),
    "bf16": _profile(
        (16, 5, Mean(2, 24), 1.0, Mean(0.003, 0.072)),
        (48, 16, Mean(6, 112), 5, Mean(0.02, 0.48)),
    ),
}
