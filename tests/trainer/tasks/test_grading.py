"""Who grades by default, and what the pages that peers get then hold."""

import json
from pathlib import Path

import pytest

from node.errors import UserError
from node.protocol.fields import decode
from node.protocol.tasks import Index, Page
from node.rewards.capabilities import capabilities_from
from tests.support.sandbox import needs_sandbox
from trainer.config_loading import config_from
from trainer.model.starting_model import StartingModel
from trainer.tasks.gold import GoldSample
from trainer.tasks.prepare import prepare_tasks
from trainer.tasks.sources import load_problems

GOLD = "86753"
MATH = {"question": "1+2=", "answer": GOLD, "solution": rf"\boxed{{{GOLD}}}", "level": "hard"}
CODE = {"question": "3=", "test_list": [f"assert f() == {GOLD}"]}
MINE = """
def mine(completions, **_): return [0] * len(completions)
class World:
    def reset(self, seed, level): ...
    def step(self, reply): ...
"""


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Gives the tasks, and all the bytes that peers may get."""
    monkeypatch.setattr(GoldSample, "check", lambda _: [])  # It starts graders, which is slow.
    (tmp_path / "mine.py").write_text(MINE)

    def run(*files, allow_code=False, **keys):
        for number, rows in enumerate(files):
            (tmp_path / f"{number}.json").write_text(json.dumps(rows))
        own = {"reward": keys.pop("reward")} if "reward" in keys else {}
        mix = [own | {"source": str(tmp_path / f"{n}.json")} for n in range(len(files))]
        table = {"model": "tiny", "steps": 1, "sampling": {"max_tokens": 2}}
        table["tasks"] = {"mix": mix, "chat": False, "held_out": 0} | keys
        config = config_from(table, Path("run.toml"))
        capabilities = capabilities_from(
            allow_code, [f"{tmp_path}/mine.py:{n}" for n in ("mine", "World")]
        )
        sets = [load_problems(each, 0, capabilities) for each in config.tasks.sources]
        model = StartingModel("tiny")
        tasks = prepare_tasks(
            config, sets, model.chat(), model.context, capabilities, tmp_path / "pages"
        )
        return tasks, b"".join(path.read_bytes() for path in (tmp_path / "pages").iterdir())

    return run


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"reward": "mine"},
        {"rewards": {"math": 1, "mine": 2}},
        {"environment": "World"},
        pytest.param({"environment": "python", "allow_code": True}, marks=needs_sandbox),
    ],
    ids=str,
)
def test_by_default_no_page_has_a_gold(prepare, tmp_path, keys):
    tasks, served = prepare([MATH] * 3, **keys)
    assert GOLD.encode() not in served
    assert (b"hard" in served) == (keys.get("environment") == "World")
    assert GOLD.encode() in (tmp_path / "answers" / pages_of(tmp_path, tasks)[0]).read_bytes()


def pages_of(folder, tasks):
    index = decode((folder / "answers" / tasks.answers[0].index.digest).read_bytes(), Index)
    return [blob.digest for _, blob in index.pages]


def test_workers_grade_if_the_config_says_so(prepare):
    tasks, served = prepare([MATH], graded_by="worker")
    assert (tasks.sources[0].reward, GOLD.encode() in served) == ("math", True)


@needs_sandbox
def test_workers_share_the_cost_of_a_run_that_is_all_code(prepare, tmp_path):
    files = [[CODE | {"question": f"{a}{b}="} for b in range(3)] for a in range(2)]
    tasks, _ = prepare(*files, allow_code=True)
    assert ([each.reward for each in tasks.sources], tasks.answers) == (["code"] * 2, ())
    for number, source in enumerate(tasks.sources):
        ((_, blob),) = decode((tmp_path / "pages" / source.index.digest).read_bytes(), Index).pages
        page = decode((tmp_path / "pages" / blob.digest).read_bytes(), Page)
        assert [task.prompt[:2] for task in page.tasks] == [(number, n) for n in range(3)]


@needs_sandbox
@pytest.mark.parametrize("files", [[[CODE, CODE], [MATH, MATH]], [[CODE, MATH, CODE], [CODE]]])
def test_one_task_that_is_not_code_keeps_all_at_home(prepare, files):
    with pytest.raises(UserError, match="which the owner would grade; pass --allow-code"):
        prepare(*files)
    tasks, served = prepare(*files, allow_code=True)
    assert (sum(each.count for each in tasks.sources), GOLD.encode() in served) == (4, False)


@pytest.mark.parametrize("reward", ["math", "mine"])
def test_workers_grade_built_in_tasks_by_the_reward_that_is_named(prepare, reward):
    tasks, _ = prepare(graded_by="worker", mix=[{"source": "tiny", "reward": reward}])
    assert [each.reward.partition("@")[0] for each in tasks.sources] == [reward]
