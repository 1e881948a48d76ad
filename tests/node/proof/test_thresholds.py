import math
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from node.proof.fitting import Survey, means_of, suggest, widest
from node.proof.thresholds import (
    CHECKS,
    LEVELS,
    PROFILES,
    at_temperature,
    contradiction,
    judge,
    limit,
    released_limit,
)
from node.protocol.fields import decode, encode
from node.protocol.thresholds import Figures, Mean, Thresholds
from tests.support.release import unpack_release

FP32, BF16 = PROFILES["fp32"], PROFILES["bf16"]
LENGTHS = (1, 16, 500, 1024, 32_000, 256 * 131_072)
RELEASED_BF16 = Thresholds(Figures(16, 5, 2.2, 1.0, 0.0045), Figures(48, 16, 7, 5, 0.03))

groups = st.tuples(st.builds(Figures, *[st.floats(0, 100)] * 5), st.integers(1, LENGTHS[-1]))
surveys = st.builds(Survey, st.sampled_from([*PROFILES]), st.lists(groups, min_size=1, max_size=6))


def limits(thresholds, formula=limit):
    return [formula(thresholds, *each) for each in PLACES]


PLACES = [(level, name, tokens) for level in LEVELS for name in CHECKS for tokens in LENGTHS]


def allows_all_that(wide, narrow):
    return all(a >= b * (1 - 1e-12) for a, b in zip(wide, narrow, strict=True))


def test_a_marginal_figure_is_inconclusive():
    figures = [Figures(0, 0, 0, margin, 0) for margin in (0.001, 0.1, 3.0)]
    judgements = [judge(each, 1024, FP32).judgement for each in figures]
    assert judgements == ["accepted", "inconclusive", "fraud"]


def test_a_short_group_gets_more_room_for_its_means_and_a_long_one_for_its_worst():
    mean = Figures(0, 0, 0, 0, FP32.noise.mean_margin * 1.2)
    worst = Figures(0, 0, 0, FP32.noise.worst_margin * 1.2, 0)
    passes = [judge(f, n, FP32).judgement == "accepted" for f in (mean, worst) for n in (64, 99999)]
    assert passes == [True, False, False, True]


def test_the_bias_of_bf16_passes_at_every_length():
    honest = Figures(0, 1.5, 1.5, 0, 0)
    assert {judge(honest, tokens, BF16).judgement for tokens in LENGTHS} == {"accepted"}


def test_thresholds_that_the_first_release_stored_keep_their_formula():
    stored = encode({"noise": RELEASED_BF16.noise, "gross": RELEASED_BF16.gross})
    thresholds = decode(stored, Thresholds)
    assert [*decode(encode(thresholds), dict)] == ["noise", "gross"]
    found = [judge(Figures(0, 1.5, 1.5, 0, 0), tokens, thresholds) for tokens in (1024, 32_000)]
    assert [each.detail for each in found] == ["", "mean mantissa 1.5, limit 1.3"]


@pytest.mark.parametrize("precision", PROFILES)
def test_the_first_release_accepts_whatever_a_profile_does(precision, tmp_path):
    profile, script = (
        PROFILES[precision],
        (
            "import sys; from node.proof.thresholds import judge\n"
            "from node.protocol.fields import decode\n"
            "from node.protocol.run import Figures, Thresholds\n"
            "shape = tuple[Thresholds, list[tuple[Figures, int]]]\n"
            "rules, cases = decode(sys.stdin.buffer.read(), shape)\n"
            "print(*(judge(*each, rules).judgement for each in cases))"
        ),
    )
    cases = [
        (Figures(**{name: 0.999 * limit(profile, level, name, n) for name in CHECKS}), n)
        for level in LEVELS
        for n in LENGTHS
    ]
    line = ["env", f"PYTHONPATH={unpack_release(tmp_path)}", sys.executable, "-P", "-c", script]
    found = subprocess.check_output(line, input=encode((profile, cases)), text=False).split()
    assert found == [b"accepted"] * len(LENGTHS) + [b"inconclusive"] * len(LENGTHS)


@given(surveys)
def test_suggested_thresholds_pass_what_was_measured_and_are_safe_for_released_nodes(survey):
    found = decode(encode(suggest(survey)), Thresholds)
    assert {judge(*each, found).judgement for each in survey.honest} == {"accepted"}
    assert allows_all_that(limits(found, released_limit), limits(found))
    assert contradiction(found) is None


@given(surveys)
def test_the_widest_of_two_narrows_neither(survey):
    for other in (PROFILES[survey.precision], RELEASED_BF16):
        both = limits(widest(other, suggest(survey)))
        assert allows_all_that(both, limits(other))
        assert allows_all_that(both, limits(suggest(survey)))


def test_bias_and_spread_are_told_apart():
    rng = random.Random(0)
    lengths = rng.choices([100, 1000, 10_000], k=400)
    honest = [(Figures(0, 0, rng.gauss(1.5, 3 / math.sqrt(n)), 0, 0), n) for n in lengths]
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


def test_means_that_are_looser_than_released_nodes_would_be_are_a_contradiction():
    noise = replace(BF16.means.noise, mean_mantissa=Mean(3.0, 1.0))
    wrong = replace(BF16, means=replace(BF16.means, noise=noise))
    assert "noise.mean_mantissa must be at least 6.0" in contradiction(wrong)
    swapped = replace(BF16, means=replace(BF16.means, noise=BF16.means.gross, gross=noise))
    assert "no term in" in contradiction(swapped)
