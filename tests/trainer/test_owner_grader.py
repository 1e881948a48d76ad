"""The grader of a run that its owner grades, with no swarm around it."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from node.errors import UserError
from node.protocol.assignments import TaskPages
from tests.support.talker import allowing, rows_in
from trainer.config_loading import config_from
from trainer.grading import open_grader
from trainer.model.starting_model import StartingModel
from trainer.pool.groups import FAILED_GRADING
from trainer.tasks.prepare import prepare_tasks
from trainer.tasks.prepared import answers_beside, reader_of
from trainer.tasks.sources import load_problems

FUNCTIONS = """
def by_step(completions, level, trainer_state):
    return [None, *[level[0] / (trainer_state.global_step - 1)] * (len(completions) - 1)]
def misspelt(levle): ...
"""


def opened(tiny, folder, reward):
    """The grader, still to be entered, and a coroutine function that gives its only task."""
    capabilities = allowing(folder, FUNCTIONS, reward)
    keys = {"source": rows_in(folder, {"prompt": "1=", "level": 6}), "rewards": {reward: 2}}
    table = {"model": "tiny", "steps": 4, "tasks": keys, "sampling": {"max_tokens": 1}}
    config = config_from(table, folder / "run.toml")
    model = StartingModel("tiny")
    sets = [load_problems(config.tasks, 0, capabilities)]
    tasks = prepare_tasks(config, sets, model.chat(), model.context, capabilities, folder / "pages")
    answers = answers_beside(folder / "pages")
    recipe = replace(tiny.recipe, sources=tasks.sources)
    run = SimpleNamespace(digest="0" * 64, body=SimpleNamespace(recipe=recipe))
    opening = open_grader(config, capabilities, run, tiny.description, answers, tasks.answers)
    return opening, lambda: TaskPages(reader_of(answers)).task(tasks.answers[0], 0)


async def test_a_group_gets_its_weighted_rewards_and_a_failure_costs_only_that_group(
    tiny, tmp_path
):
    opening, only_task = opened(tiny, tmp_path, "by_step")
    (group,) = tiny.groups([0])
    async with opening as grader:
        task = await only_task()
        assert grader.functions["by_step"]["weight"] == 2
        assert await grader.grade(task, group, 1) == FAILED_GRADING
        assert (await grader.score(task, group, 3)).totals == [None, *[6] * 7]
        assert (await grader.grade(task, group, 3)).rewards == (6,) * 8


async def test_a_function_that_cannot_work_is_refused_at_the_start(tiny, tmp_path):
    opening, _ = opened(tiny, tmp_path, "misspelt")
    with pytest.raises(UserError, match=r"'levle'.*tried on the completions '1' and '2'"):
        await opening.__aenter__()
