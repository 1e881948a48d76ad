import math

import pytest

from node.proof.history import History
from node.proof.thresholds import PROFILES, judge, limit
from node.protocol.thresholds import Statistics

FP16 = PROFILES["fp16"]


def statistics(mantissa=0.0, margin=0.0):
    return Statistics(0, mantissa, mantissa, 0, margin)


def history_of(groups, each, tokens=320):
    history = History()
    for _ in range(groups):
        history = history.after(each, tokens)
    return history


def test_it_is_a_mean_by_tokens_in_which_old_groups_fade():
    both = History().after(statistics(1.0), 160).after(statistics(0.0), 450)
    assert (both.tokens, both.mean_mantissa) == (600, 0.25)
    assert history_of(1000, statistics()).tokens == pytest.approx(16 * 320)


def test_the_mildest_int8_group_of_the_tiny_model_is_within_noise_but_unlike_its_key():
    own = history_of(8, statistics(0.036))
    int8 = statistics(0.41)
    assert judge(int8, 320, FP16).judgement == "accepted"
    assert "whose own is 0.036" in own.objection(int8, 320, FP16)
    assert own.objection(statistics(0.1), 320, FP16) is None


def test_a_few_values_that_round_apart_fit_a_key_that_has_had_none():
    assert (
        history_of(8, statistics(), 48).objection(statistics(5 / 128), 48, PROFILES["fp32"]) is None
    )


def test_a_key_cannot_creep_up_to_what_one_group_is_allowed():
    history = history_of(8, statistics(0.03))
    taken = []
    for _ in range(500):
        most = min(history.most_mantissa(320, FP16), limit(FP16, "noise", "mean_mantissa", 320))
        tries = (statistics(most * share / 100) for share in range(100, 0, -1))
        taken.append(next(f for f in tries if not history.objection(f, 320, FP16)))
        history = history.after(taken[-1], 320)
    mean = sum(each.mean_mantissa for each in taken) / len(taken)
    assert mean < 0.35 + 6 / math.sqrt(15 * 320) < 0.65 * limit(FP16, "noise", "mean_mantissa", 320)


def test_margins_that_pass_in_each_group_can_fail_together():
    each = statistics(margin=0.9 * limit(FP16, "noise", "mean_margin", 320))
    assert history_of(1, each).excess(FP16) is None
    assert history_of(8, each).excess(FP16).startswith("mean margin")
