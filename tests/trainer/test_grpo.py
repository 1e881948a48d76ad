import math

import pytest
import torch

from trainer.grpo import advantages, token_losses


def test_advantages_are_standardised_within_the_group():
    assert advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)
    assert advantages([1, 1]) == [0, 0]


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
    loss, clipped = token_losses(new, torch.tensor([-3.0]), torch.tensor([advantage]), 0.2, 4.0)
    loss.backward()
    assert loss.item() == pytest.approx(-objective)
    assert new.grad.item() == pytest.approx(-objective if has_gradient else 0)
    assert clipped.item() is not has_gradient
