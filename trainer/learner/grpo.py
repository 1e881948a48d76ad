"""GRPO with two-sided clipping, as in section 3.4 of the INTELLECT-2 paper."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from trainer.config import TrainingConfig

# Keeps a group whose rewards barely differ from having huge advantages.
_STD_FLOOR = 1e-4


@dataclass(frozen=True)
class Terms:
    """For each token. `clipped` is whether either bound cut off the objective's gradient."""

    loss: torch.Tensor
    kl: torch.Tensor
    clipped: torch.Tensor


def advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward, standardised within its group."""
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _STD_FLOOR) for reward in rewards]


def token_terms(
    new: torch.Tensor,
    old: torch.Tensor,
    reference: torch.Tensor,
    entropy: torch.Tensor,
    advantage: torch.Tensor,
    rules: TrainingConfig,
) -> Terms:
    """The first three are log-probabilities: under this policy, the step's first, and the start.

    PPO's clip leaves the ratio unbounded where the advantage is negative; `delta` bounds it there.
    """
    ratio = (new - old).exp()
    objective = torch.minimum(
        ratio.clamp(max=rules.delta) * advantage,
        ratio.clamp(1 - rules.epsilon, 1 + rules.epsilon) * advantage,
    )
    kl = (reference - new).exp() - (reference - new) - 1
    loss = -objective + rules.kl_coefficient * kl - rules.entropy_coefficient * entropy
    return Terms(loss, kl.detach(), objective != ratio * advantage)
