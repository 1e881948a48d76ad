from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_field

from node.compute import Compute
from node.proof.checks import Figures, check_rewards, judge
from node.proof.rollouts import Completion, write_groups
from sim.cheats import PlantedAnswer
from tests.support.tiny import tiny_config
from trainer.coordinator import THRESHOLDS
from trainer.learner import Learner


def validate(tiny, groups):
    work = [(tiny.assignments(range(len(groups))), write_groups(groups))]
    (findings,) = tiny.compute.validate(tiny.folder, work, THRESHOLDS["fp32"])
    return [(finding.judgement, finding.check) for finding in findings]


def with_longest(group, change):
    longest = max(group.completions, key=lambda completion: len(completion.tokens))
    changed = [change(each) if each is longest else each for each in group.completions]
    return replace(group, completions=tuple(changed))


def test_honest_groups_are_accepted(tiny):
    groups = tiny.groups(range(30))
    assert max(len(each.proofs) for group in groups for each in group.completions) == 2
    assert set(validate(tiny, groups)) == {("accepted", "")}


def test_a_planted_answer_has_a_valid_proof_and_fails_only_the_replay(tiny):
    cheat = PlantedAnswer(tiny.recipe)
    work = [(tiny.assignments(), cheat.roll_out(tiny.folder, tiny.assignments()))]
    for finding in tiny.compute.validate(tiny.folder, work, THRESHOLDS["fp32"])[0]:
        assert (finding.judgement, finding.check) == ("fraud", "sampling")
        assert finding.figures["exponent_mismatches"] <= 1


def test_another_model_is_fraud(tiny, tmp_path):
    Learner(replace_field(tiny_config(), seed=1), tmp_path / "description").save(tmp_path / "other")
    work = [
        (tiny.assignments(), Compute(tiny.recipe).roll_out(tmp_path / "other", tiny.assignments()))
    ]
    for finding in tiny.compute.validate(tiny.folder, work, THRESHOLDS["fp32"])[0]:
        assert finding.judgement == "fraud"
        assert finding.figures["exponent_mismatches"] > 38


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


def test_a_prompt_of_ones_own_and_an_inflated_reward_are_fraud(tiny):
    first, second = tiny.groups()
    groups = [replace(first, prompt=(4, 4, 5)), replace(second, rewards=(1.0,) * 8)]
    assert validate(tiny, groups) == [("fraud", "assignment"), ("fraud", "reward")]


def test_a_graders_time_out_is_never_fraud(tiny):
    group = replace(tiny.groups()[0], rewards=(1.0, 0.0))
    assert check_rewards(group, [1.0, None]) is None
    assert check_rewards(group, [None, 0.0]).judgement == "inconclusive"
    assert check_rewards(group, [1.0, 1.0]).judgement == "inconclusive"


def test_a_marginal_figure_is_inconclusive():
    margins = (0.001, 0.1, 3.0)
    judgements = [judge(Figures(margin=each), THRESHOLDS["fp32"]).judgement for each in margins]
    assert judgements == ["accepted", "inconclusive", "fraud"]
