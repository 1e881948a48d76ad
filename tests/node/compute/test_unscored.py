"""Groups with no score, from a worker through the file to a validator."""

from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_field

from node.compute.launch import start_compute
from node.errors import Refused
from node.proof.rollouts import Group, read_groups, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.run import GRADER_VERSION, OWNER
from node.protocol.tasks import GroupFile, Task
from tests.support.talker import allowing

SOURCE = """
import os
def mine(completions, prompts):
    if os.path.exists(__file__ + ".broken"):
        raise KeyError("no judge")
    return [-1, -3, *[None] * 6] if prompts[0] == "some" else [float("nan")] * 8
"""


def with_grader(recipe, grader):
    sources = (replace_field(recipe.sources[0], reward=grader),)
    return replace_field(recipe, sources=sources, grader_version=GRADER_VERSION)


def test_no_score_is_never_a_0_and_never_fraud(tiny, tmp_path):
    capabilities = allowing(tmp_path, SOURCE, "mine")
    recipe = with_grader(tiny.recipe, label := capabilities.plugins[-1].label)
    compute = start_compute(recipe, None, capabilities)
    work = [
        replace(each, grader=label, task=Task(each.task.prompt, f'{{"prompt": "{prompt}"}}'))
        for each, prompt in zip(tiny.assignments(), ("some", "none"), strict=True)
    ]

    def made():
        groups = compute.generator.make_groups(tiny.folder, work, tiny.sampling)
        return read_groups(write_groups(groups), range(2), recipe)

    def checks(groups):
        files = [GroupFile(work, write_groups(groups))]
        (findings,) = compute.checker.validate(tiny.folder, files, PROFILES["fp32"])
        return [(each.judgement, each.check) for each in findings]

    some, none = made()
    assert (some.rewards, none.rewards) == ((-1, -3, *[-2] * 6), ())
    assert checks([some, none]) == [("accepted", "")] * 2
    swapped = [replace(some, rewards=none.rewards), replace(none, rewards=some.rewards)]
    assert checks(swapped) == [("inconclusive", "reward")] * 2

    (tmp_path / "mine.py.broken").touch()
    failed = made()
    assert all("KeyError: 'no judge'" in each.failure for each in failed)
    assert checks(failed) == checks([some, none]) == [("inconclusive", "grading-failed")] * 2


def test_a_worker_cannot_claim_that_of_a_built_in_grader_or_of_the_owner(tiny):
    (group,) = tiny.groups([0])
    with pytest.raises(Refused, match="a reward is not between"):
        read_groups(write_groups([replace(group, rewards=())]), [0], tiny.recipe)
    failed = write_groups([Group(0, (), (), (), failure="it failed")])
    with pytest.raises(Refused, match="columns"):
        read_groups(failed, [0], with_grader(tiny.recipe, OWNER))
