import math

import pytest
import torch

from node.model.loss import Logprobs, token_terms
from trainer.config import TrainingConfig
from trainer.learner.updates import compute_advantages, loss_settings


def test_advantages_are_standardised_within_the_group():
    assert compute_advantages([[1, 0, 0, 0], [1, 1]]) == [
        pytest.approx([1.5, -0.5, -0.5, -0.5], 1e-3),
        [0, 0],
    ]


@pytest.mark.parametrize(
    ("ratio", "advantage", "objective", "has_gradient"),
    [
        (1.1, 2, 2.2, True),
        (0.5, 2, 1.0, True),
        (1.5, 2, 2.4, False),
        (9.0, 2, 2.4, False),
        (0.5, -2, -1.6, False),
        (1.1, -2, -2.2, True),
        (3.0, -2, -6.0, True),
        (9.0, -2, -8.0, False),
    ],
)
def test_every_clipping_branch(ratio, advantage, objective, has_gradient):
    new = torch.tensor([math.log(ratio) - 3], requires_grad=True)
    old, reference, entropy = torch.tensor([[-3.0], [-2.5], [0.7]])
    terms = token_terms(
        Logprobs(new, old, reference, old, [1]),
        entropy,
        torch.tensor([advantage]),
        loss_settings(TrainingConfig()),
    )
    terms.loss.backward()
    odds = math.exp(0.5) / ratio  # Of the reference to the policy.
    kl = odds - math.log(odds) - 1
    assert terms.loss.item() == pytest.approx(-objective + 0.001 * kl - 1e-4 * 0.7, abs=2e-6)
    assert new.grad.item() == pytest.approx(
        -objective * has_gradient + 0.001 * (1 - odds), abs=2e-6
    )
    assert terms.clipped.item() is not has_gradient
