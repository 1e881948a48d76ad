"""A task gets the same rewards whether it names its grader itself or the owner keeps its answer."""

from contextlib import closing

import pytest

from node.protocol.episodes import Episode, Outcome
from node.protocol.run import OWNER
from node.protocol.tasks import Task
from node.rewards.calling import TrainerState
from node.rewards.capabilities import capabilities_from
from node.rewards.grading import Graders
from node.rewards.inputs import DecodedGroup, GradingSpec
from node.rewards.rewards import RewardFormula, Rewards
from node.rewards.scores import RewardFailed

TEXTS = ["7", "8", "7"]
ROW = '{"prompt": "", "answer": "7"}'
MINE = "def mine(completions, answer): return [5 if c == answer[0] else None for c in completions]"


@pytest.fixture
def capabilities(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return capabilities_from(False, [f"{tmp_path}/mine.py:mine"])


def totals(rewards, task, grader, group):
    return rewards.score(GradingSpec.of_task(task, grader), group, TrainerState()).totals


@pytest.mark.parametrize(("grader", "expected"), [("number", [1.5, 0, -1]), ("", [0.5, None, -2])])
def test_an_environments_reward_adds_to_the_graders(grader, expected):
    group = DecodedGroup(TEXTS, outcomes=[Outcome(0.5), Outcome(None), Outcome(-2)])
    served = Task((0,), "7", episode=Episode("World@1", grader=grader))
    answer = GradingSpec(0, grader, "7").as_answer()
    kept = Task((0,), answer, episode=Episode("World@1", grader=OWNER))
    assert totals(Rewards(Graders()), served, "World@1", group) == expected
    assert totals(Rewards(Graders(), [RewardFormula()]), kept, "World@1", group) == expected


def test_a_reward_function_gives_no_score_on_either_side(capabilities):
    plugin = capabilities.plugin("mine")
    served = Task((0,), ROW)
    kept = Task((0,), GradingSpec(0, "", "", ROW).as_answer())
    with closing(Rewards(Graders(capabilities), [RewardFormula(plugins=(plugin,))])) as rewards:
        assert totals(rewards, served, plugin.label, DecodedGroup(TEXTS)) == [5, None, 5]
        assert totals(rewards, kept, OWNER, DecodedGroup(TEXTS)) == [5, None, 5]


def test_a_reward_function_of_another_version_of_the_graders_is_not_called(capabilities):
    rewards = Rewards(Graders(capabilities, version=1))
    with pytest.raises(RewardFailed, match="graded by version 1"):
        totals(rewards, Task((0,), ROW), capabilities.plugin("mine").label, DecodedGroup(TEXTS))


def test_a_spec_is_stored_as_it_always_was():
    stored = '{"source":1,"grader":"math","answer":"7","columns":"","place":""}'
    assert GradingSpec(1, "math", "7").as_answer() == stored
