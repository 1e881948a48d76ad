import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from node.proof.calibration import CalibrationSample, means_of, suggest, widest
from node.proof.thresholds import (
    CHECKS,
    LEVELS,
    PROFILES,
    at_temperature,
    contradiction,
    judge,
    limit,
)
from node.protocol.fields import decode, encode
from node.protocol.thresholds import Limits, Mean, Statistics, Thresholds

FP32 = PROFILES["fp32"]
BF16 = PROFILES["bf16"]
LENGTHS = (1, 16, 500, 1024, 32_000, 256 * 131_072)
STORED = {"noise": Limits(16, 5, 2.2, 1.0, 0.0045), "gross": Limits(48, 16, 7, 5, 0.03)}

groups = st.tuples(st.builds(Statistics, *[st.floats(0, 100)] * 5), st.integers(1, LENGTHS[-1]))
samples = st.builds(
    CalibrationSample, st.sampled_from(list(PROFILES)), st.lists(groups, min_size=1, max_size=6)
)


PLACES = [(level, name, tokens) for level in LEVELS for name in CHECKS for tokens in LENGTHS]


def limits(thresholds):
    return [limit(thresholds, level, name, tokens) for level, name, tokens in PLACES]


def allows_all_that(wide, narrow):
    return all(a >= b * (1 - 1e-12) for a, b in zip(wide, narrow, strict=True))


def test_a_marginal_statistic_is_inconclusive():
    statistics = [Statistics(0, 0, 0, margin, 0) for margin in (0.001, 0.1, 3.0)]
    judgements = [judge(each, 1024, FP32).judgement for each in statistics]
    assert judgements == ["accepted", "inconclusive", "fraud"]


def test_a_short_group_gets_more_room_for_its_means_and_a_long_one_for_its_worst():
    mean = Statistics(0, 0, 0, 0, limit(FP32, "noise", "mean_margin", 1024) * 1.2)
    worst = Statistics(0, 0, 0, FP32.noise.worst_margin * 1.2, 0)
    passes = [judge(f, n, FP32).judgement == "accepted" for f in (mean, worst) for n in (64, 99999)]
    assert passes == [True, False, False, True]


def test_the_bias_of_bf16_passes_at_every_length():
    honest = Statistics(0, 1.5, 1.5, 0, 0)
    assert {judge(honest, tokens, BF16).judgement for tokens in LENGTHS} == {"accepted"}


@pytest.mark.parametrize("tokens", LENGTHS)
def test_a_mean_that_was_stored_as_one_number_keeps_its_limit(tokens):
    found = limit(decode(encode(STORED), Thresholds), "noise", "mean_mantissa", tokens)
    assert found == pytest.approx(2.2 * (1 + math.sqrt(1024 / tokens)) / 2)


def test_means_that_were_stored_apart_take_the_place_of_those_numbers():
    means = {"noise": BF16.noise, "gross": BF16.gross}
    found = decode(encode(STORED | {"means": means, "mixture": True}), Thresholds)
    assert found == replace(BF16, mixture=True)
    assert list(decode(encode(found), dict)) == ["noise", "gross", "mixture"]


@given(samples)
def test_suggested_thresholds_pass_what_was_measured(sample):
    found = decode(encode(suggest(sample)), Thresholds)
    assert {judge(*each, found).judgement for each in sample.honest} == {"accepted"}
    assert contradiction(found) is None


@given(samples)
def test_the_widest_of_two_narrows_neither(sample):
    for other in (PROFILES[sample.precision], Thresholds(**STORED)):
        both = limits(widest(other, suggest(sample)))
        assert allows_all_that(both, limits(other))
        assert allows_all_that(both, limits(suggest(sample)))


def test_bias_and_spread_are_told_apart():
    rng = random.Random(0)
    lengths = rng.choices([100, 1000, 10_000], k=400)
    honest = [(Statistics(0, 0, rng.gauss(1.5, 3 / math.sqrt(n)), 0, 0), n) for n in lengths]
    found = means_of(honest).mean_mantissa
    assert (found.bias, found.spread) == (pytest.approx(1.5, 0.01), pytest.approx(3, 0.1))


def test_each_profile_is_consistent_and_looser_than_the_one_before():
    assert [contradiction(each) for each in PROFILES.values()] == [None] * 3
    fp32, fp16, bf16 = map(limits, PROFILES.values())
    assert allows_all_that(fp16, fp32)
    assert allows_all_that(bf16, fp16)


def test_a_lower_temperature_widens_the_margins_alone():
    assert at_temperature(BF16, 2) == BF16
    ratios = zip(PLACES, limits(at_temperature(BF16, 0.5)), limits(BF16), strict=True)
    assert {(CHECKS[name], a / b) for (_, name, _), a, b in ratios} == {
        ("sampling", 2),
        ("toploc", 1),
    }


@pytest.mark.parametrize(
    ("name", "value"), [("worst_margin", 6), ("mean_mantissa", Mean(1, 113)), ("mean_margin", 1)]
)
def test_noise_above_gross_is_a_contradiction(name, value):
    wrong = Thresholds(replace(BF16.noise, **{name: value}), BF16.gross)
    assert f"noise.{name} may not be above" in contradiction(wrong)
