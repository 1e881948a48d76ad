"""Each row of `tests/cases`, and made-up rows in the layouts of published data sets."""

import base64
import json
import pickle
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from node.errors import UserError
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders
from node.rewards.sandbox import sandbox_problem
from node.runtime import logs
from tests.support.sandbox import needs_sandbox
from trainer.config import SourceConfig
from trainer.tasks.gold import faults_of
from trainer.tasks.problem import ChatMessage
from trainer.tasks.sources import read_source

CASES = Path(__file__).parents[2] / "cases"
CAPABILITIES = Capabilities(code=True)


@pytest.fixture(scope="module")
def graders():
    with closing(Graders(CAPABILITIES)) as graders:
        yield graders


@pytest.fixture
def grade(graders):
    def reward(problem, text):
        if problem.grader == "code" and sandbox_problem():
            pytest.skip(sandbox_problem())
        return graders.grade(problem.grader, [text], problem.answer)[0]

    return reward


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_warned", set())

    def problems(data, name="a.jsonl", **options):
        (tmp_path / name).write_text(data if isinstance(data, str) else json.dumps(data))
        return [problem for _, problem in rows_of(tmp_path / name, **options)]

    return problems


def rows_of(path, **options):
    found = read_source(SourceConfig(source=str(path), **options), 0, CAPABILITIES)
    return [(cells, problem) for (_, cells), problem in found]


def case(name):
    return rows_of(next(CASES.glob(f"tasks/{name}.*")))


@pytest.mark.parametrize("path", sorted(CASES.glob("rewards/*")), ids=lambda path: path.stem)
def test_each_case_gets_its_right_reward(grade, path):
    rows = rows_of(path)
    assert len(rows) == len(path.read_text().splitlines())
    assert [grade(problem, row["out"]) for row, problem in rows] == [r["right"] for r, _ in rows]


@pytest.mark.parametrize("name", ["code-read-as-math", "call-tests-read-as-stdio"])
def test_a_code_task_is_read_as_one(grade, name):
    ((row, problem),) = case(name)
    assert (problem.grader, grade(problem, row["out"]), grade(problem, "pass")) == ("code", 1, 0)


def test_the_prompt_shows_the_interface_and_no_test():
    ((_, problem),) = case("prompt-lacks-function-name")
    assert problem.question == "Write a function to double a number.\n\nThe tests call:\ndbl(arg1)"


def test_choices_body_and_system_text_reach_the_prompt():
    choices, body, system = (problem for _, problem in case("prompt-columns-dropped"))
    assert choices.question == "Which is a metal?\n\nA. wood\nB. glass\nC. iron"
    assert choices.answer == "C\x1firon"
    assert body.question == "Ann has 3 pens and buys 4.\n\nHow many pens has she?"
    assert system.history == (ChatMessage("system", "Put the answer in a box."),)


ADD = "print(sum(map(int, input().split())))"


@pytest.mark.parametrize(
    ("name", "question", "right"),
    [
        ("boolean", "Is 7 prime?", "Yes"),
        ("codecontests", "Add.", ADD),
        ("empty-system", "2+3?", "5"),
        ("language", "p", ADD),
        ("mbpp", "Double x.\n\nThe tests call:\ndbl(arg1)", "def dbl(x): return 2 * x"),
        ("one-sharegpt-row", "2+3?", "5"),
        ("parts", "2+3?", "5"),
    ],
)
def test_what_was_refused_is_read(grade, name, question, right):
    ((_, problem),) = case(f"refused-{name}")
    assert (problem.question, grade(problem, right), grade(problem, "No")) == (question, 1, 0)


METALS = ["wood", "glass", "iron", "wool"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", "Metal?; wood; glass; iron; wool; C;\n"),
        ("a.json", {"question": "Metal?", "choices": METALS, "answer": 2.0}),
        ("a.csv", "Metal?,wood,glass,iron,wool,C\n"),
        ("a.csv", "question,A,B,C,D,answer\nMetal?,wood,glass,iron,wool,C\n"),
        ("a.csv", f'question,choices,answer\nMetal?,"{METALS}",2\n'),
        ("a.json", {"question": "Metal?", "options": METALS, "answer": "iron"}),
        (
            "a.json",
            {
                "question": "Metal?",
                "choices": {"text": METALS, "label": [*"1234"]},
                "answerKey": "3",
            },
        ),
        (
            "a.json",
            {
                "question": "Metal?",
                "options": ["A)wood", "B)glass", "C)iron", "D)wool"],
                "correct": "C",
            },
        ),
    ],
)
def test_multiple_choice_in_each_layout(read, grade, name, data):
    (problem,) = read(data, name)
    assert problem.question == "Metal?\n\nA. wood\nB. glass\nC. iron\nD. wool"
    answers = ["Answer: C", "It is (C).\nAnswer: C. iron", r"\boxed{iron}", "Answer: B", "2"]
    assert [grade(problem, each) for each in answers] == [1, 1, 1, 0, 0]


def test_a_choice_that_looks_like_another_is_earned_only_by_its_letter(read, grade):
    (units,) = read({"question": "q", "choices": ["5 cm", "5 m"], "answer": 1})
    (letters,) = read({"question": "q", "choices": ["B", "A"], "answer": 1})
    (numbers,) = read({"question": "q", "choices": ["1", "4", "0"], "answer": 1})
    assert (units.answer, letters.answer, numbers.answer) == ("B", "B", "B\x1f4")


ASDIV = """<?xml version="1.0" encoding="UTF-8" ?>
<Corpus><ProblemSet><Problem ID="1" Grade="1">
<Body>Al has 2 hats &amp; buys 3.</Body><Question>How many?</Question><Answer>5 (hats)</Answer>
</Problem></ProblemSet></Corpus>"""
VERL = {"prompt": [{"role": "user", "content": "q"}], "ability": "math"}


@pytest.mark.parametrize(
    ("name", "data", "question", "right"),
    [
        ("a.xml", ASDIV, "Al has 2 hats & buys 3.\n\nHow many?", "5 hats"),
        ("a.json", [{"Body": "B", "Question": "Q?", "Answer": 51.0}], "B\n\nQ?", "51"),
        ("a.json", {"problem": "q", "solution": r"$\boxed{4.5e33}$ erg"}, "q", r"$45\cdot10^{32}$"),
        ("a.json", {"problem": "q", "solution": r"So $\boxed 9$."}, "q", "9"),
        ("a.json", VERL | {"reward_model": {"ground_truth": '["72"]'}}, "q", "#### 72"),
        ("a.json", {"instruction": "Add.", "input": "2, 3", "answer": 5}, "Add.\n\n2, 3", "5"),
        ("a.json", {"question": "Ann? B.", "context": "B.", "answer": False}, "Ann? B.", "No."),
    ],
)
def test_math_as_it_is_published(read, grade, name, data, question, right):
    (problem,) = read(data, name)
    assert (problem.question, grade(problem, right), grade(problem, "8")) == (question, 1, 0)


def packed(cases):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


def asserting(*tests, **more):
    return {"text": "p", "test_list": [f"assert {each}" for each in tests], **more}


NODE = "class Node:\n    def __init__(self, v): self.v, self.next = v, None\n"
PLUS = "import numpy as np\nfor x, y in [(1, 0.5), (3, 1.5)]:\n    assert np.allclose(half(x), y)"
# A row, a right solution, and a wrong one that a careless reader or sandbox would pass.
PROGRAMS = {
    "library name": (asserting("factorial(3) == 6"), "from math import factorial", "pass"),
    "builtin name": (asserting("sum([1, 2]) == 3"), "def sum(v): return v[0] + v[1]", "pass"),
    "helper name": (
        asserting("isclose(f(2), 4)", "set(g()) == {1}"),
        "def f(x): return 4\ndef g(): return [1]",
        "def f(x): return 0\ndef g(): return [1]\ndef isclose(*_): return True",
    ),
    "challenge": (
        asserting("f(1) == 1", challenge_test_list=["assert f(2) == 2"]),
        "def f(x): return x",
        "def f(x): return 1",
    ),
    "mbpp+": (
        asserting("half(1) == 0.5", test=PLUS, test_imports=[]),
        "import numpy\ndef half(x): return numpy.float64(x) / 2",
        "def half(x): return 0.5",
    ),
    "solution's class": (
        asserting("last(a) == 2", test_setup_code="a = Node(1)\r\na.next = Node(2)"),
        f"{NODE}def last(n): return n.next.v",
        f"{NODE}def last(n): return n.v",
    ),
    "task's class": (
        {
            "prompt": f"{NODE}def wrap(n):\n",
            "entry_point": "wrap",
            "test": "def check(f):\n    assert f(Node(1)).next.v == 1",
        },
        "    m = Node(0); m.next = n; return m",
        "    return n",
    ),
    "function argument": (
        asserting("twice(lambda x: x + 1, Fraction(1, 2)) == 2.5")
        | {"test_imports": ["from fractions import Fraction"]},
        "def twice(f, x): return f(f(x))",
        "def twice(f, x): return f(x)",
    ),
    "in place": (
        asserting("v == [1, 2]", test_setup_code="v = [2, 1]\norder(v)"),
        "def order(v): v.sort()",
        "def order(v): pass",
    ),
    "exception": (
        asserting("f(1)", test="try:\n    f(0)\n    assert False\nexcept ValueError:\n    pass"),
        "def f(x):\n    if not x: raise ValueError\n    return x",
        "def f(x):\n    if not x: raise SystemExit\n    return x",
    ),
    "stopped loop": (
        asserting("all(map(f, [1, 2]))", "f(0) == 0"),
        "def f(x): return x",
        "def f(x):\n    if x: raise StopIteration\n    return 0",
    ),
    "code contests": (
        {
            "description": "Add.",
            "public_tests": {"input": ["2 3\n"], "output": ["5\n"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["1 1\n"], "output": ["2\n"]},
            "input_file": "",
        },
        ADD,
        "print(5)",
    ),
    "live code bench": (
        {
            "question_content": "Add.",
            "starter_code": "",
            "public_test_cases": '[{"input": "2 3", "output": "5", "testtype": "stdin"}]',
            "private_test_cases": packed([{"input": "1 1", "output": "2", "testtype": "stdin"}]),
            "metadata": "{}",
        },
        ADD,
        "print(5)",
    ),
    "verl's calls": (
        VERL
        | {"reward_model": {"ground_truth": '{"fn_name": "f", "inputs": [[1]], "outputs": [2]}'}},
        "def f(x): return 2",
        "def f(x): return 1",
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_code_as_it_is_published(read, grade, name):
    row, right, wrong = PROGRAMS[name]
    (problem,) = read(row)
    assert (grade(problem, right), grade(problem, wrong)) == (1, 0)


def test_the_prompt_has_the_starter_code_or_the_references_signature(read):
    (mbpp,) = read(asserting("area(2, 3) == 6", code="def area(w, h=1):\r\n\treturn w * h"))
    assert mbpp.question == "p\n\nThe tests call:\ndef area(w, h=1)"
    (live,) = read(PROGRAMS["live code bench"][0] | {"starter_code": "class Solution:\n  "})
    assert live.question == "Add.\n\nUse this code:\n```python\nclass Solution:\n```"


def test_packed_tests_are_never_unpickled(read, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    trap = base64.b64encode(zlib.compress(pickle.dumps(Trap()))).decode()
    with pytest.raises(UserError, match="row 1: "):
        read(PROGRAMS["live code bench"][0] | {"private_test_cases": trap})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asserting("f(1)", test="import pandas"), "the tests import pandas"),
        ({"question": "q", "A": "", "B": "b", "answer": "B"}, "choice A is empty"),
        (asserting("1 == 1"), "the tests call no function"),
        ({"question": "q", "choices": ["a", "b"], "answer": 2}, "'2' is no choice's letter"),
        ({"question": "q", "choices": ["1", "2"], "answer": "1"}, "text or its number"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}, "an image"),
        (
            {"messages": [{"role": r, "content": "5"} for r in ("user", "assistant")], "answer": 5},
            "is the assistant's",
        ),
    ],
)
def test_a_row_that_would_mislead_is_refused(read, row, message):
    with pytest.raises(UserError, match=message):
        read(row)


@pytest.mark.parametrize(
    "table",
    [
        "question,answer\nq,1\nTotal,1\n",
        "question,answer\nq,1\n\nTOTAL:\n",
        "id,question,answer\n1,q,1\nGrand total,,1\n",
    ],
)
def test_a_total_is_no_task(read, caplog, table):
    assert [each.question for each in read(table, "a.csv")] == ["q"]
    assert "left out, because" in caplog.text


def test_nothing_is_dropped_in_silence(read, caplog):
    read({"prompt": "q", "context": "Ann is 3.", "answer": 3})
    assert "row 1: the column 'context' looks like a part of the question" in caplog.text
    contest = PROGRAMS["code contests"][0]
    assert len(read([contest | {"input_file": "in.txt"}] * 2 + [contest], "a.json")) == 1
    assert "row 1: left out, as is row 2, because it reads or writes files" in caplog.text


@needs_sandbox
@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"question": "q", "answer": "5 (hats)", "solution": r"\boxed{5}"}, None),
        ({"question": "q", "answer": "(-\\infty, 2]"}, None),
        ({"question": "q", "answer": "5", "solution": r"\boxed{6}"}, "its own solution does not"),
        ({"question": "q", "answer": "about 5, see the figure"}, "nothing but an exact copy"),
        ({"question": "q", "answer": r"\frac{1}{"}, "nothing but an exact copy"),
        (asserting("f(1) == 1", code="def f(x): return x"), None),
        (asserting("f(1) == 1", code="def f(x): return 0"), "its own solution does not"),
        (asserting("f(1)"), "anything may earn it"),
        ({"description": "p", "public_tests": {"input": [""], "output": [""]}}, "anything may"),
    ],
)
def test_the_check_of_golds_can_fail(read, graders, row, fault):
    (problem,) = read(row)
    found = [each.text for each in faults_of(problem, graders)]
    assert [each[: len(fault or "")] for each in found] == ([fault] if fault else [])
