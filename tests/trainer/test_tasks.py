import pytest

from node.errors import UserError
from tests.support.data import outside
from tests.support.tiny import tiny_config
from trainer.learner import Learner
from trainer.tasks import built_in
from trainer.tasks.files import read_problems
from trainer.tasks.problem import Problem, ProblemSet


def test_gsm8k_is_read_as_published():
    problems = read_problems(outside("gsm8k-train.jsonl")).problems
    assert len(problems) == 1000
    assert [problem.answer for problem in problems[:2]] == ["72", "10"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, encoding):
    text = '{"Question": "Café?", "Answer": 0.10}\r\n\r\n{"prompt": "b", "answer": "x\\n#### 2"}'
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    assert read_problems(tmp_path / "a.jsonl").problems == [
        Problem("Café?", "0.10"),
        Problem("b", "2"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "line 2: not JSON"),
        (b"[]", "line 2: expected a JSON object"),
        (b'{"question": "a"}', "line 2: no 'answer'"),
        (b'{"question": "a", "answer": null}', "line 2: 'answer' must be text or a number"),
        (b'{"question": "caf\xe9", "answer": 1}', "line 2: 'question' is not valid UTF-8"),
    ],
)
def test_a_bad_row_names_its_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"question": "a", "answer": "1"}\n' + line)
    with pytest.raises(UserError, match=message):
        read_problems(tmp_path / "a.jsonl")


def test_lookup_asks_for_the_age_that_it_states():
    for problem in built_in.lookup(0).problems:
        name = problem.question.rpartition(" ")[2].rstrip("?")
        assert f"{name} is {problem.answer}" in problem.question


def test_held_out_prompts_are_never_trained_on_and_long_ones_are_counted(tmp_path):
    problems = [*built_in.tiny().problems * 2, Problem("1" * 9000, "1", chat=False)]
    tasks = Learner(tiny_config(), tmp_path).tokenise(ProblemSet(problems, "number", 1))
    assert (len(tasks.held_out), len(tasks.training), tasks.too_long) == (100, 1050, 1)
    assert not set(tasks.held_out) & set(tasks.training)
