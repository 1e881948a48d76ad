"""Each folder of `tests/cases/reported`, through the command that its user would type."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from node.errors import UserError
from node.runtime import logs
from node.runtime.child import Child
from tests.support.offline import offline as offline
from tests.support.outputs import says
from tests.support.sandbox import needs_sandbox
from trainer.cli import models
from trainer.cli.app import app

CASES = Path(__file__).parents[2] / "cases" / "reported"
GREEDY = ("--samples", 1, "--temperature", 0)
GRADE = ("grade", "tasks.jsonl", "--completions", "out")


@pytest.fixture
def case(offline, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_warned", set())

    def enter(name):
        monkeypatch.chdir(shutil.copytree(CASES / name, tmp_path / name))

    return enter


def plugins(*names):
    return [f"--plugin=mine.py:{name}" for name in names]


def tried(*names):
    lines = says(app, "try", "run.toml", "--prompts", 1, "--samples", 1, *plugins(*names))
    (group,) = [each for each in lines if each["event"] == "group"]
    return group["prompt"], group["completions"][0]


def test_thinking_between_other_marks_is_not_graded(case):
    case("thinking-marks")
    for tasks, most, right in (("tasks.jsonl", 6, 1), ("cut-off.jsonl", 2, 0)):
        (found,) = says(app, "eval", "model", "--tasks", tasks, *GREEDY, "--max-tokens", most)
        assert found["pass@1"] == right


@pytest.mark.slow
def test_a_reward_function_gets_messages_as_trl_gives_them(case):
    case("tool-messages")
    _, completion = tried("Till", "typed", "silent")
    assert completion["parts"] == {"typed": 1, "silent": 1}
    assert completion["messages"][0]["reasoning_content"] == "Two more."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tool"), [("tool-arguments", "Hotel"), ("mark-in-argument", "Pad")]
)
def test_a_tool_gets_the_argument_that_the_model_meant(case, name, tool):
    case(name)
    assert tried(tool)[1]["reward"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["turn-closed-twice", "space-at-each-seam"])
def test_a_second_turn_follows_as_many_tokens_as_the_template_gives(case, name):
    case(name)
    assert tried("Twice")[1]["messages"][2]["content"].startswith("[18]")


@pytest.mark.parametrize(
    ("name", "start"), [("prompt-already-templated", "<s>"), ("template-wants-parts", "")]
)
def test_the_question_stands_in_one_turn(case, name, start):
    case(name)
    assert tried("nothing")[0] == f"{start}<|user|>What is 2 times 3?<|done|><|assistant|>"


@pytest.mark.slow
def test_the_same_task_is_held_out_on_another_day(case, monkeypatch):
    case("template-with-date")
    options = ("--tasks", "tasks.jsonl", *plugins("row_number"), "--held-out", 1, "--max-tokens", 2)
    monkeypatch.setattr(models, "Child", Child)  # Only a new process reads the zone.
    rows = set()
    for zone in ("XXA+12", "XXB-12"):
        monkeypatch.setenv("TZ", zone)
        rows.add(says(app, "eval", "model", *options, "--samples", 1)[0]["mean_reward"])
    assert len(rows) == 1


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("adapter-own-template", "adapter"),
        ("adapter-of-multimodal", "adapter"),
        ("multimodal-refused", "model"),
    ],
)
def test_a_folder_writes_what_transformers_and_peft_make_it_write(case, name, model):
    case(name)
    options = ("--tasks", "tasks.jsonl", "--plugin", "same.py:same", "--max-tokens", 8)
    assert says(app, "eval", model, *options, *GREEDY)[0]["pass@1"] == 1


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        pytest.param("tests-as-functions", (), marks=needs_sandbox),
        ("column-absent-in-a-row", ("has_word", "is_short")),
        ("gold-list-as-text", ()),
    ],
)
def test_each_row_gets_its_right_reward(case, name, functions):
    case(name)
    rights = [json.loads(line)["right"] for line in Path("tasks.jsonl").read_text().splitlines()]
    assert [each["reward"] for each in says(app, *GRADE, *plugins(*functions))] == rights


def test_a_puzzle_is_refused_unless_the_owner_names_the_grader(case):
    case("puzzle-read-as-math")
    with pytest.raises(UserError, match=r"line 1: .*'numbers'.*give a reward function"):
        CliRunner().invoke(app, GRADE, catch_exceptions=False)
    assert len(says(app, *GRADE, "--reward", "math")) == 3


def test_placeholders_are_named_and_the_other_rows_keep_their_numbers(case, caplog):
    case("placeholder-gold")
    path = Path("tasks.jsonl")
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines, lines[0]]))
    assert [(each["row"], each["reward"]) for each in says(app, *GRADE)] == [(1, 1), (4, 1)]
    assert "line 2: left out, because 'proof'" in caplog.text
    assert "line 3: left out, because 'notfound'" in caplog.text


def test_one_row_without_a_gold_does_not_stop_the_file(case, caplog):
    case("one-row-without-gold")
    assert len(says(app, "tasks", "tasks.jsonl")) == 39
    assert "line 17: left out, because 'reward_model.ground_truth' is empty" in caplog.text


@pytest.mark.parametrize("options", [(), ("--answer-column", "Correct Answer")])
def test_wrong_choices_in_their_own_columns_reach_the_prompt(case, options):
    case("wrong-choices-dropped")
    (task,) = says(app, "tasks", "tasks.csv", *options)
    choices = dict(line.split(". ") for line in task["prompt"].splitlines()[2:])
    assert sorted(choices.values()) == ["Gecko", "Heron", "Otter", "Trout"]
    assert [choices[task["answer"][0]], task["answer"][1]] == ["Otter", "Otter"]
