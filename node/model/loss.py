"""GRPO with two-sided clipping, as in section 3.4 of the INTELLECT-2 paper, and its successors."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

# Keeps a group whose rewards barely differ from having huge advantages.
_STD_FLOOR = 1e-4


@dataclass(frozen=True)
class LossSettings:
    """All that the loss of a token depends on, beside the log-probabilities and the advantage."""

    #: One of grpo, dapo, dr_grpo, gspo and cispo.
    kind: str
    #: The ratio is clipped this far below and above 1. For CISPO the second is the cap itself.
    clip_low: float
    clip_high: float
    #: The paper's delta, which bounds the ratio where the advantage is negative.
    ratio_cap: float
    #: Whether a token is weighted by how stale its policy was, and the most that it then counts.
    corrects_for_sampler: bool
    max_correction: float
    kl_coefficient: float
    entropy_coefficient: float


@dataclass(frozen=True)
class Logprobs:
    """The log-probabilities of the tokens of some samples, which lie end to end."""

    #: Under the weights as they are now, as they were when the step began, and at the start.
    new: torch.Tensor
    old: torch.Tensor
    reference: torch.Tensor
    #: Under the policy that drew it. NaN where no validator has told us.
    sampler: torch.Tensor
    lengths: Sequence[int]


@dataclass(frozen=True)
class Terms:
    """The loss and its parts, for each token. `clipped` says that a bound changed the gradient."""

    loss: torch.Tensor
    kl: torch.Tensor
    clipped: torch.Tensor


def compute_advantages(
    groups: Sequence[Sequence[float]], scale: str = "group"
) -> list[list[float]]:
    """Each reward less its group's mean, over the deviation in the `group` or the `batch`."""
    of_batch = statistics.stdev([reward for group in groups for reward in group])
    found = []
    for rewards in groups:
        mean = statistics.fmean(rewards)
        deviation = statistics.stdev(rewards) if scale == "group" else of_batch
        divisor = 1.0 if scale == "none" else deviation + _STD_FLOOR
        found.append([(reward - mean) / divisor for reward in rewards])
    return found


def token_weights(lengths: Sequence[int], max_tokens: int, loss: str) -> list[float]:
    """For each sample, what each of its tokens counts for. A masked one has the length 0."""

    def divisor(length: int) -> int:
        match loss:
            case "dapo" | "cispo":  # Every token alike, so that long samples count for more.
                return tokens
            case "dr_grpo":  # By a constant, so that no length is favoured.
                return max_tokens * len(lengths)
        return length * len(lengths)  # The mean over a sample, and then over samples.

    tokens = sum(lengths)
    return [1 / divisor(length) if length else 0.0 for length in lengths]


def token_terms(
    logs: Logprobs, entropy: torch.Tensor, advantage: torch.Tensor, rules: LossSettings
) -> Terms:
    new, reference = logs.new, logs.reference
    change = new - logs.old
    ratio = (_mean_of_its_sample(change, logs.lengths) if rules.kind == "gspo" else change).exp()
    if rules.kind == "cispo":
        # The weight is clipped and not the update, so no token loses its gradient.
        objective = ratio.clamp(max=rules.clip_high).detach() * advantage * new
        clipped = ratio > rules.clip_high
    else:
        # PPO's clip leaves the ratio unbounded where the advantage is negative, but for the cap.
        objective = torch.minimum(
            ratio.clamp(max=rules.ratio_cap) * advantage,
            ratio.clamp(1 - rules.clip_low, 1 + rules.clip_high) * advantage,
        )
        clipped = objective != ratio * advantage
    if rules.corrects_for_sampler:
        # Truncated importance sampling, from the policy that drew a token to the step's first.
        correction = (logs.old - logs.sampler).nan_to_num(0.0).exp()
        objective = objective * correction.clamp(max=rules.max_correction)
    kl = (reference - new).exp() - (reference - new) - 1
    loss = -objective + rules.kl_coefficient * kl - rules.entropy_coefficient * entropy
    return Terms(loss, kl.detach(), clipped)


def _mean_of_its_sample(values: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    return torch.cat([each.mean().expand(len(each)) for each in values.split([*lengths])])
