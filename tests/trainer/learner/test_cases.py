"""What `eval` gives for the folders in `tests/cases/models`, whose models write a known text."""

from contextlib import closing
from pathlib import Path

import pytest

from node.compute.launch import start_compute
from node.engines.choice import EngineChoice
from node.proof.thresholds import PROFILES
from node.protocol.run import GRADER_VERSION, Recipe
from node.protocol.tasks import Assignment
from node.rewards.calling import TrainerState
from node.rewards.capabilities import Capabilities
from tests.support.folders import CASES
from trainer.config_loading import config_from
from trainer.model.starting_model import StartingModel
from trainer.run.offline import Sampler
from trainer.tasks.problem import ProblemSet
from trainer.tasks.prompts import tokenise
from trainer.tasks.rewards import owners_rewards
from trainer.tasks.sampling import sampling_for
from trainer.tasks.sources import load_problems


def config_and_problems(case):
    table = {"model": case, "steps": 1, "tasks": {"source": "tasks.jsonl"}}
    sampling = {"max_tokens": 6, "group_size": 2, "temperature": 0.01}
    config = config_from(table | {"sampling": sampling}, CASES / "run.toml")
    return config, ProblemSet(list(load_problems(config.tasks, 0, Capabilities()).problems))


@pytest.mark.parametrize(
    ("case", "reward"),
    [
        ("extra-file", 1),
        ("tied-flag", 1),
        ("fp8", 1),
        ("thinking-ends", 1),
        ("thinking-never-ends", 0),
        ("turn-end", 1),
    ],
)
def test_each_folder_gives_its_right_value(case, reward):
    config, problems = config_and_problems(case)
    sampler = Sampler(config, EngineChoice(), Capabilities())
    (sampled,) = sampler.sample(problems, 0, samples=1, temperature=0)
    (problem,) = problems.problems
    with closing(owners_rewards([config.tasks], Capabilities(), config.grading)) as rewards:
        scores = rewards.score(problem.grading_spec(), sampled.group, TrainerState())
    assert scores.totals == [reward]


def test_a_validator_sees_the_same_thinking_as_the_worker(tmp_path):
    config, problems = config_and_problems("thinking-ends")
    starting = StartingModel(config.model)
    sampling = sampling_for(config, [problems], starting.chat(), starting.context)
    model = starting.describe(tmp_path)
    recipe = Recipe(model, "fp32", sampling, (), 64, grader_version=GRADER_VERSION)
    ((problem, task),) = tokenise(problems.problems, starting.chat())
    work, folder = Assignment(0, 0, task, problem.grader, (1, 2)), Path(config.model)
    compute = start_compute(recipe)
    (group,) = compute.generator.make_groups(folder, [work], sampling)
    (finding,) = compute.checker.judge(folder, [(work, group)], PROFILES["fp32"], sampling)
    assert (group.rewards, finding.judgement) == ((1, 1), "accepted")
