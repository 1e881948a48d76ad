"""GRPO with two-sided clipping, as in section 3.4 of the INTELLECT-2 paper, and its successors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from node.protocol.gradients import LossSettings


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
    if rules.unbiased_kl:
        kl = kl * change.exp()
    loss = -objective + rules.kl_coefficient * kl - rules.entropy_coefficient * entropy
    return Terms(loss, kl.detach(), clipped)


def _mean_of_its_sample(values: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    return torch.cat([each.mean().expand(len(each)) for each in values.split([*lengths])])
