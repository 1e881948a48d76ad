import math

import pytest
import torch

from node.proof.sampling import Distributions, gumbel


def splitmix64(seed, counter):
    mask = (1 << 64) - 1
    z = (seed + counter * 0x9E3779B97F4A7C15) & mask
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & mask
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & mask
    return z ^ (z >> 31)


def test_the_noise_is_splitmix64_in_whole_numbers():
    assert splitmix64(0, 1) == 0xE220A8397B1DCDAF
    seed = (1 << 63) - 5
    position = 70_000
    bits = [splitmix64(seed, (position << 20) + lane + 1) >> 41 for lane in range(300)]
    expected = [-math.log(-math.log((each + 0.5) / 2**23)) for each in bits]
    noise = gumbel(torch.tensor([seed]), torch.tensor([position]), 300)
    assert noise[0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("vocabulary", "temperature"), [(8, 1.0), (600, 0.7)])
def test_draws_follow_the_softmax(vocabulary, temperature):
    logits = torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(0)) * 0.7
    seeds = torch.arange(40_000)
    tokens = Distributions(logits, temperature).draw(seeds * 0, seeds, seeds % 3)
    expected = (logits[0] / temperature).softmax(0) * len(seeds)
    chi_square = ((tokens.bincount(minlength=vocabulary) - expected) ** 2 / expected).sum()
    assert chi_square < vocabulary + 4 * math.sqrt(2 * vocabulary)


def test_only_the_drawn_token_replays():
    distributions = Distributions(
        torch.randn(1, 600, generator=torch.Generator().manual_seed(1)), 1
    )
    zeros = torch.zeros(600, dtype=torch.int64)
    drawn = distributions.draw(zeros[:1], zeros[:1], zeros[:1])
    margins = distributions.margins(zeros, zeros, zeros, torch.arange(600))
    assert (margins == 0).nonzero()[:, 0].tolist() == drawn.tolist()
    assert (margins >= 0).all()
