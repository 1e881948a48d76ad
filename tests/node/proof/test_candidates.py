"""top-k, top-p and min-p: what is drawn, and what a validator makes of a draw near the edge."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from node.proof.sampling import Distributions
from node.protocol.run import CandidateRule

RULES = [
    CandidateRule(top_k=1),
    CandidateRule(top_k=2),
    CandidateRule(top_k=20),
    CandidateRule(top_k=5000),
    CandidateRule(top_p=0.3),
    CandidateRule(top_p=0.95),
    CandidateRule(min_p=0.1),
    CandidateRule(20, 0.8, 0.05),
]
each_rule = pytest.mark.parametrize("rule", RULES, ids=str)


def logits_of(rows, spread=2.0, seed=0):
    return torch.randn(rows, 1100, generator=torch.Generator().manual_seed(seed)) * spread


def as_transformers_keeps(logits, rule):
    if rule.top_k:
        logits = TopKLogitsWarper(rule.top_k)(None, logits)
    return MinPLogitsWarper(rule.min_p)(None, TopPLogitsWarper(rule.top_p)(None, logits))


def drawn_and_judged(workers, validators, rule, own_rule=...):
    rows = torch.arange(len(workers))
    tokens = Distributions(workers, 1, rule if own_rule is ... else own_rule).draw(rows, rows, rows)
    return tokens, Distributions(validators, 1, rule).margins(rows, rows, rows, tokens)


@each_rule
@pytest.mark.parametrize("spread", [0.3, 2.0])
def test_draws_follow_what_transformers_keeps(rule, spread):
    logits, seeds = logits_of(1, spread), torch.arange(20_000)
    tokens = Distributions(logits, 0.7, rule).draw(seeds * 0, seeds, seeds % 3)
    expected = as_transformers_keeps(logits / 0.7, rule)[0].softmax(0) * len(seeds)
    counts, usual = tokens.bincount(minlength=len(expected)), expected > 1
    assert not counts[expected == 0].any()
    assert counts[expected > 12].all()
    chi_square = ((counts - expected) ** 2 / expected)[usual].sum()
    assert chi_square < usual.sum() + 5 * math.sqrt(2 * usual.sum())


def test_log_probabilities_are_of_the_whole_distribution():
    logits, rows = logits_of(4), torch.arange(4)
    found = Distributions(logits, 1, CandidateRule(top_k=2)).logprobs(rows, logits.argmax(1))
    torch.testing.assert_close(found, logits.log_softmax(1).amax(1))


@each_rule
@pytest.mark.parametrize("error", [0, 0.002, 0.1])
def test_an_honest_margin_is_never_more_than_the_error_in_the_logits(rule, error):
    logits = logits_of(1500)
    noise = torch.rand(logits.shape, generator=torch.Generator().manual_seed(1))
    _, margins = drawn_and_judged(logits + error * noise, logits, rule)
    assert margins.max() <= 1.02 * error
    assert error < 0.1 or margins.any()


def test_a_token_just_past_the_edge_is_what_a_plain_mask_would_call_fraud():
    logits, rule = logits_of(1500), CandidateRule(top_k=2)
    tokens, margins = drawn_and_judged(logits.bfloat16(), logits, rule)
    is_outside = as_transformers_keeps(logits, rule).gather(1, tokens[:, None])[:, 0].isinf()
    assert is_outside.any()
    assert 0 < margins[is_outside].max() < 0.07


@pytest.mark.parametrize("rule", [each for each in RULES if each.top_k < 5000], ids=str)
def test_one_who_ignores_the_rule_or_keeps_only_the_likeliest_is_far_off(rule):
    logits = logits_of(400)
    assert drawn_and_judged(logits, logits, rule, None)[1].max() > 0.5
    if rule.top_k != 1:
        assert drawn_and_judged(logits, logits, rule, CandidateRule(top_k=1))[1].max() > 0.5


def test_a_validators_own_overflow_is_no_margin():
    logits = logits_of(2)
    broken = logits.index_fill(1, torch.tensor([3]), torch.nan)
    assert drawn_and_judged(logits, broken, RULES[-1])[1].isnan().all()
