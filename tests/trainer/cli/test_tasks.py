import json

import pytest

from tests.support.data import outside
from tests.support.offline import offline as offline
from tests.support.sandbox import needs_sandbox


def rewards(offline, path, column):
    return [each["reward"] for each in offline.json("grade", path, "--completions", column)]


@pytest.mark.parametrize(
    "model", ["6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"]
)
def test_grade_agrees_with_openais_gsm8k_labels(offline, model):
    path = outside("gsm8k-solutions.jsonl")
    labels = [json.loads(line)[model]["is_correct"] for line in path.read_text().splitlines()]
    assert rewards(offline, path, f"{model}.solution") == labels


def test_math_500_solutions_earn_their_own_answers_and_not_others(offline):
    rows = json.loads(outside("math500.json").read_text())
    assert sum(rewards(offline, outside("math500.json"), "solution")) >= 0.99 * len(rows)
    shifted = [row | {"answer": rows[n - 1]["answer"]} for n, row in enumerate(rows)]
    (offline.folder / "shifted.json").write_text(json.dumps(shifted))
    assert sum(rewards(offline, "shifted.json", "solution")) <= 0.01 * len(rows)


@needs_sandbox
def test_every_humaneval_reference_solution_passes(offline):
    assert rewards(offline, outside("humaneval.jsonl.gz"), "canonical_solution") == [1] * 60


def test_a_missing_column_is_not_an_empty_completion(offline):
    (offline.folder / "a.csv").write_text("question,answer,output\nq,1,\n")
    assert rewards(offline, "a.csv", "Output") == [0]
    assert "line 2: no column 'outptu'" in offline.mistake(
        "grade", "a.csv", "--completions", "outptu"
    )


MINE = """
def length(completion_ids, **_): return [len(each) for each in completion_ids]
def share(completions, completion_ids, answer, **_): return [1 / int(each) for each in answer]
"""


def test_grade_uses_a_lone_plugin_and_shows_why_it_fails(offline):
    (offline.folder / "mine.py").write_text(MINE)
    (offline.folder / "a.csv").write_text("question,answer,out\nq,4,123\nq,0,1\n")
    command = ("grade", "a.csv", "--completions", "out", "--plugin")
    first, second = offline.json(*command, "mine.py:share")
    assert (first, second["timed_out"]) == ({"row": 1, "reward": 0.25, "timed_out": False}, False)
    assert "ZeroDivisionError: division by zero" in second["error"]
    assert "mine.py, line 3, in " in second["error"]
    assert second["error"].endswith("on a.csv, line 3")
    assert second["reward"] is None

    assert "name a tokenizer with --model" in offline.mistake(*command, "mine.py:length")
    weighted = ("--model", "tiny", "--reward", "length=0.5", "--reward", "math")
    first, _ = offline.json(*command, "mine.py:length", *weighted)
    assert (first["reward"], first["parts"]) == (1.5, {"length": 3, "math": 0})


def test_grade_fails_if_the_function_does_on_every_row(commands):
    (commands.folder / "mine.py").write_text(MINE)
    (commands.folder / "a.csv").write_text("question,answer,out\nq,0,1\nq,0,2\n")
    result = commands.run(
        "trainer", "grade", "a.csv", "--completions=out", "--plugin=mine.py:share"
    )
    assert (result.returncode, len(result.stdout.splitlines())) == (1, 2)
    assert "grading failed on every row" in result.stderr


def test_tasks_check_names_each_faulty_task(commands):
    (commands.folder / "a.csv").write_text("question,answer\nq,4\nq,it depends on 3 things\n")
    result = commands.run("trainer", "tasks", "a.csv", "--check")
    assert (result.returncode, json.loads(result.stdout)["place"]) == (1, "a.csv, line 3")
