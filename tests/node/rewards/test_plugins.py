import json
from contextlib import closing

import pytest

from node.errors import UserError
from node.protocol.fields import Blob
from node.protocol.run import Source
from node.rewards.capabilities import Capabilities, capabilities_from
from node.rewards.grading import Graders
from node.rewards.rewards import Rewards
from node.rewards.scores import RewardFailed
from tests.support.rewards import as_a_worker

FUNCTIONS = """
def chat(prompts, completions, completion_ids, level, trainer_state, **kwargs):
    return [len(p) + len(c[0]["content"]) + sum(i) + n
            for p, c, i, n in zip(prompts, completions, completion_ids, level)]
async def narrow(completions):
    return [None, -2]
def silent(completions, **kwargs):
    return [float("nan"), None]
def keyed(completions, **kwargs):
    return {0: 1.0, 1: 1.0}
"""
ROW = json.dumps({"prompt": [{"role": "user", "content": "q"}], "level": 100})


@pytest.mark.parametrize(
    ("name", "expected"), [("chat", [112, 123]), ("narrow", [-2, -2]), ("silent", [])]
)
def test_a_trl_reward_function_works_unchanged(tmp_path, name, expected):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    capabilities = capabilities_from(False, [f"{tmp_path}/mine.py:{name}"])
    with closing(Rewards(Graders(capabilities))) as rewards:
        assert (
            as_a_worker(rewards, capabilities.graders[-1], ["a", "bc"], ROW, [[10], [20]])
            == expected
        )


def test_a_function_that_fails_gives_no_rewards_of_0(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    capabilities = capabilities_from(False, [f"{tmp_path}/mine.py:keyed"])
    with (
        closing(Rewards(Graders(capabilities))) as rewards,
        pytest.raises(RewardFailed, match="return a list"),
    ):
        as_a_worker(rewards, capabilities.graders[-1], ["a", "bc"], ROW)


def test_an_installed_package_is_found_with_its_version(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    (info := tmp_path / "mine-1.2.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text("[intellect_node.rewards]\nshort = mine:narrow\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), ":")
    with closing(Rewards(Graders(capabilities_from(False, [])))) as rewards:
        assert as_a_worker(rewards, "short@1.2", ["a", "b"], ROW) == [-2, -2]


def test_a_node_that_lacks_a_reward_says_what_to_do():
    def advice(reward, package=""):
        return Capabilities().lacks(Source(reward, 1, 1, Blob.of(b"x"), package))

    assert advice("math") is None
    assert "--allow-code" in advice("code")
    assert "install mine==1.2" in advice("short@1.2", "mine")
    assert "--plugin FILE:short" in advice("short@abc")
    with pytest.raises(UserError, match="pass --allow-code"):
        as_a_worker(Rewards(Graders()), "code", ["print(1)"], "{}")
    with pytest.raises(UserError, match="does not have the grader 'short@abc'"):
        as_a_worker(Rewards(Graders()), "short@abc", ["a"], ROW)
