"""GRPO with two-sided clipping, as in section 3.4 of the INTELLECT-2 paper."""

import statistics
from collections.abc import Sequence

import torch

# Keeps a group whose rewards barely differ from having huge advantages.
_STD_FLOOR = 1e-4


def advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward, standardised within its group."""
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _STD_FLOOR) for reward in rewards]


def token_losses(
    log_probabilities: torch.Tensor,
    old_log_probabilities: torch.Tensor,
    advantage: torch.Tensor,
    epsilon: float,
    delta: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, and whether either bound cut off its gradient.

    PPO's clip leaves the ratio unbounded where the advantage is negative; `delta` bounds it there.
    """
    ratio = (log_probabilities - old_log_probabilities).exp()
    objective = torch.minimum(
        ratio.clamp(max=delta) * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage
    )
    return -objective, objective != ratio * advantage
