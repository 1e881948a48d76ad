import json
from pathlib import Path

import pytest

from node.errors import UserError
from sim.virtual.forecast import pace_of
from sim.virtual.reports import report_pace
from sim.virtual.spec import load_plan

PLAN = """
run = {{ steps = {steps}, sampling = {{ group_size = 4 }}, training = {{ groups_per_step = 16 }} }}
work = {{ parameters = 1e9, mean_tokens = 100, spread = 0, signal = 1 }}
owner = {{ tokens_per_second = {learner}, megabits = {megabits} }}
workers = [{{ tokens_per_second = {workers}, count = 2 }}]
validators = [{{ tokens_per_second = {validators} }}]
"""
AMPLE = {"steps": 6, "learner": 1e4, "workers": 1e4, "validators": 1e4, "megabits": 1e4}


def write(folder, **rates):
    (folder / "plan.toml").write_text(PLAN.format(**AMPLE | rates))
    return str(folder / "plan.toml")


@pytest.mark.parametrize(
    ("rates", "part", "seconds"),
    [
        ({"learner": 64}, "learner", 100),
        # The first worker whose speed is known gets all of step 0, so step 1 ends along with it.
        ({"workers": 32, "steps": 30}, "workers", 100),
        ({"validators": 96}, "validators", 100),
        # Three copies of 28 MB take 300 s, and three steps are under way at once.
        ({"megabits": 2.24}, "broadcast", 100),
    ],
)
def test_the_scarce_part_sets_the_pace_and_is_named(tmp_path, rates, part, seconds):
    outcome, _ = report_pace(load_plan(write(tmp_path, **rates)), 0)
    assert outcome["bottleneck"] == part
    assert outcome["seconds_per_step"] == pytest.approx(
        seconds, rel=0.4 if part == "broadcast" else 0.05
    )


@pytest.mark.parametrize(
    ("workers", "speedup"), [(1e4, 3), pytest.param(8, 0.75, marks=pytest.mark.soak)]
)
def test_a_swarm_pays_only_if_it_generates_faster_than_the_owner_would(tmp_path, workers, speedup):
    path = write(tmp_path, learner="64, generates_per_second = 32", workers=workers, steps=30)
    outcome, _ = report_pace(load_plan(path), 0)
    assert (outcome["speedup"], outcome["most_speedup"]) == (pytest.approx(speedup, rel=0.1), 3)


def test_the_command_writes_its_report_and_a_seed_repeats(commands):
    arguments = ("sim", "plan", write(commands.folder, learner=64), "--seed", 3)
    assert "The learner sets the pace" in commands.run(*arguments, "--report", "report.json").stdout
    (outcome,) = commands.json(*arguments)
    assert outcome == json.loads((commands.folder / "report.json").read_text())
    assert (outcome["steps"], outcome["learner_busy"], outcome["wasted"]) == (
        6,
        pytest.approx(1),
        16 / (16 + 6 * 16),  # Only the practice of two workers.
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("count", "amount", "unknown key 'workers.amount'"),
        ("steps = 6", "steps = 1", "at least 2"),
        ("mean_tokens = 100", "mean_tokens = 5000", "within run.sampling.max_tokens"),
        ("steps = 6", "steps = 1000000000", "lower run.steps"),
        ("validators = [{", "validators = [{ certified = false,", "must be certified"),
    ],
)
def test_a_bad_plan_says_why(tmp_path, old, new, message):
    path = Path(write(tmp_path))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        load_plan(str(path))


def test_the_papers_machines_are_only_just_enough():
    plan = load_plan("paper")
    speeds = [each.tokens_per_second for each in plan.workers]
    assert (max(speeds) / min(speeds), round(plan.batch_seconds / 60)) == (30, 22)
    assert 1 < plan.worker_capacity <= 1.3
    assert 1 < plan.validator_capacity <= 1.3


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_at_the_papers_size_the_learner_is_busy_and_little_is_wasted():
    pace = pace_of(load_plan("paper"), 0)
    assert pace.learner_busy >= 0.9
    assert pace.wasted <= 0.1
