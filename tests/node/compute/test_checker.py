from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace as replace_field

from node.compute.launch import start_compute
from node.proof.checks import check_rewards
from node.proof.rollouts import Completion, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.tasks import GroupFile
from sim.cheats import workers as cheats

FP32 = PROFILES["fp32"]


def validate(tiny, groups, compute=None):
    check = GroupFile(tiny.assignments(range(len(groups))), write_groups(groups))
    (findings,) = (compute or tiny.compute).checker.validate(tiny.folder, [check], FP32)
    return [(finding.judgement, finding.check) for finding in findings]


def with_longest(group, change):
    longest = max(group.completions, key=lambda completion: len(completion.tokens))
    changed = [change(each) if each is longest else each for each in group.completions]
    return replace(group, completions=tuple(changed))


def test_honest_groups_are_accepted(tiny):
    groups = tiny.groups(range(30))
    assert max(len(each.proofs) for group in groups for each in group.completions) == 2
    assert set(validate(tiny, groups)) == {("accepted", "")}


@pytest.mark.parametrize(
    ("cheat", "check", "proofs_hold"),
    [
        (cheats.PlantedAnswer, "sampling", True),
        (cheats.WrongTemperature, "sampling", True),
        (cheats.EarlyStop, "sampling", True),
        (cheats.InflatedReward, "reward", True),
        (cheats.AnotherModel, "sampling", False),
        (cheats.QuantisedWeights, "toploc", False),
    ],
)
def test_each_cheat_fails_its_check(tiny, cheat, check, proofs_hold):
    work = tiny.assignments(range(4))
    parquet = tiny.file_from(tiny.as_a(cheat), work)
    (findings,) = tiny.compute.checker.validate(tiny.folder, [GroupFile(work, parquet)], FP32)
    assert ("fraud", check) in [(each.judgement, each.check) for each in findings]
    assert all((each.statistics["mean_mantissa"] < 0.02) == proofs_hold for each in findings)


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (lambda each: Completion(each.tokens[:1], each.proofs[:1]), "termination"),
        (lambda each: Completion((6, *each.tokens[1:]), each.proofs), "termination"),
        (lambda each: Completion(each.tokens, (bytes(258), *each.proofs[1:])), "toploc"),
        (lambda each: Completion(each.tokens, (b"\xff\xd9" * 129, *each.proofs[1:])), "toploc"),
    ],
)
def test_one_bad_sample_names_its_check_and_spares_the_next_group(tiny, change, check):
    first, second = tiny.groups()
    assert validate(tiny, [with_longest(first, change), second]) == [
        ("fraud", check),
        ("accepted", ""),
    ]


@given(st.integers(0, 65535), st.binary(min_size=256, max_size=256))
def test_no_made_up_proof_passes_or_crashes(tiny, modulus, coefficients):
    proof = modulus.to_bytes(2) + coefficients
    (group,) = tiny.groups(range(1))
    forged = with_longest(group, lambda each: Completion(each.tokens, (proof, *each.proofs[1:])))
    assert validate(tiny, [forged]) == [("fraud", "toploc")]


def test_a_prompt_of_ones_own_is_fraud(tiny):
    (group,) = tiny.groups(range(1))
    assert validate(tiny, [replace(group, prompt=(4, 4, 5))]) == [("fraud", "assignment")]


def test_the_papers_eos_floor_drops_an_honest_group_and_blames_nobody(tiny):
    sampling = replace_field(tiny.sampling, eos_floor=0.5)
    strict = start_compute(replace_field(tiny.recipe, sampling=sampling))
    assert validate(tiny, tiny.groups(range(1)), strict) == [("inconclusive", "termination")]


def test_a_graders_time_out_is_never_fraud(tiny):
    group = replace(tiny.groups()[0], rewards=(1.0, 0.0))
    assert check_rewards(group, [1.0, None]) is None
    assert check_rewards(group, [None, 0.0]).judgement == "inconclusive"
    assert check_rewards(group, [1.0, 1.0]).judgement == "inconclusive"


def test_too_high_a_reward_for_a_program_is_marginal_since_it_may_roll_dice(tiny):
    group = replace(tiny.groups()[0], rewards=(1.0, 0.0))
    assert check_rewards(group, [0.0, 0.0], repeatable=False).is_marginal
    assert not check_rewards(group, [None, 0.0], repeatable=False).is_marginal
    assert not check_rewards(group, [1.0, -1.0], repeatable=False).is_marginal
