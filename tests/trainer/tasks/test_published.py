"""Made-up rows in the layouts of published data sets. Each is read rightly, or says why not."""

import json
from contextlib import closing

import pytest

from node.errors import UserError
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders
from node.runtime import logs
from tests.support.sandbox import needs_sandbox
from tests.support.talker import allowing, rows_in
from trainer.config import SourceConfig
from trainer.tasks.gold import GoldSample
from trainer.tasks.sources import read_source

CAPABILITIES = Capabilities(code=True)


@pytest.fixture(scope="module")
def grade():
    with closing(Graders(CAPABILITIES)) as graders:
        yield lambda problem, *texts: graders.grade(problem.grader, texts, problem.answer)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_warned", set())

    def problems(*rows, capabilities=CAPABILITIES, **keys):
        source = SourceConfig(source=rows_in(tmp_path, *rows), **keys)
        return [problem for _, problem in read_source(source, 0, capabilities)]

    return problems


def verl(question, gold, **more):
    prompt = [{"role": "user", "content": question}]
    return {"prompt": prompt, "reward_model": {"style": "rule", "ground_truth": gold}, **more}


OLYMPIAD = {"id": 1, "context": None, "solution": ["Factor it."], "unit": None, "error": None}
MEDQA = {"options": {"A": "Iron", "B": "Zinc"}, "meta_info": "step1", "answer_idx": "B"}
SCIQ = {"distractor3": "salt", "distractor1": "sand", "distractor2": "wax", "support": "It is."}
# By data set: a row, its right answers, and its wrong ones.
ANSWERED = {
    "DAPO-Math-17k": (
        verl("Add 20 and 14. End with Answer: $Answer", "34", ability="MATH", extra_info={}),
        ["Answer: 34"],
        ["Answer: 20"],
    ),
    "DeepMath-103K": (
        {"question": "Is 9 odd?", "final_answer": "Yes", "r1_solution_1": r"\boxed{Yes}"},
        [r"\boxed{\text{Yes}}"],
        [r"\boxed{No}"],
    ),
    "OlympiadBench": (
        OLYMPIAD
        | {"question": "Solve x^2=5x-6.", "final_answer": ["$2$,$3$"], "is_multiple_answer": True},
        [r"\boxed{3, 2}"],
        [r"\boxed{2}"],
    ),
    "OlympiadBench, with the parts apart": (
        OLYMPIAD
        | {"question": "Solve x^2=5x-6.", "final_answer": ["2", "3"], "is_multiple_answer": True},
        [r"\boxed{2, 3}"],
        [r"\boxed{2}"],
    ),
    "Search-R1": (
        verl("Where is the Louvre?", {"target": ["Paris", "in Paris"]}, ability="fact-reasoning"),
        ["<answer> Paris </answer>"],
        ["<answer> Rome </answer>"],
    ),
    "MedQA": (MEDQA | {"question": "Which?", "answer": "Zinc"}, ["Answer: B"], ["Answer: A"]),
    "SciQ": (
        SCIQ | {"question": "Which is wet?", "correct_answer": "water"},
        [r"\boxed{water}"],
        [r"\boxed{sand}"],
    ),
    "WebInstruct-verified": (
        {"id": 1, "question": "Speed?", "answer": "2.5 m/s", "answer_type": "Float"},
        [r"\boxed{2.5}"],
        [r"\boxed{25}"],
    ),
}


@pytest.mark.parametrize("name", ANSWERED)
def test_an_answer_is_earned_only_by_the_right_text(read, grade, caplog, name):
    row, right, wrong = ANSWERED[name]
    (problem,) = read(row)
    assert grade(problem, *right, *wrong) == [1] * len(right) + [0] * len(wrong)
    assert not caplog.text


ADD, DOUBLE = "print(sum(map(int, input().split())))", "def double(x):\n    return 2 * x"
STDIO = [{"input": "2 3\n", "output": "5\n"}, {"input": "1 1\n", "output": "2\n"}]
ASSERTS = ["assert double(1) == 2", "\nassert double(3) == 6\n"]
CODEFORCES = {
    "description": "Add.",
    "input_format": "Two numbers.",
    "output_format": "Their sum.",
    "official_tests": STDIO,
    "generated_tests": 0,
    "generated_checker": None,
    "interaction_format": None,
    "input_mode": "stdio",
}
FUNCTIONAL = [{"input": str(n), "output": str(2 * n), "testtype": "functional"} for n in (1, 3)]
PROGRAMS = {
    "AceCode-87K": ({"question": "Double it.", "test_cases": ASSERTS, "inferences": []}, {}),
    "OpenCodeInstruct": (
        {"input": "Double it.", "output": DOUBLE, "unit_tests": json.dumps(ASSERTS)},
        {"prompt_column": "input"},
    ),
    "DeepCoder, taco": (
        {"problem": "Add.", "tests": '{"inputs": ["2 3", "1 1"], "outputs": ["5", "2"]}'},
        {},
    ),
    "DeepCoder, primeintellect": (
        {
            "problem": "Add.",
            "tests": json.dumps([{"type": "stdin_stdout"} | each for each in STDIO]),
        },
        {},
    ),
    "DeepCoder, lcbv5": (
        {
            "problem": "Double it.",
            "tests": json.dumps(FUNCTIONAL),
            "metadata": {"func_name": "double"},
        },
        {},
    ),
    "open-r1/codeforces": (CODEFORCES, {}),
}


@needs_sandbox
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_run_against_all_its_tests(read, grade, name):
    row, keys = PROGRAMS[name]
    (problem,) = read(row, **keys)
    texts = (ADD, "print(5)") if "Add." in problem.question else (DOUBLE, "def double(x): return 2")
    assert (problem.grader, grade(problem, *texts)) == ("code", [1, 0])


def test_a_codeforces_task_has_its_whole_statement_or_is_left_out(read, caplog):
    others = ({"generated_checker": "import sys"}, {"interaction_format": "Ask."})
    (problem,) = read(CODEFORCES, *(CODEFORCES | each for each in others))
    assert problem.question == "Add.\n\nInput:\nTwo numbers.\n\nOutput:\nTheir sum."
    assert "line 2: left out, because it has several right outputs" in caplog.text
    assert "line 3: left out, because it is interactive" in caplog.text


KNIGHTS = {"solution_text_format": "(1) Al is a knight\n(2) Bo is a knave", "statements": "()"}
ESSAY = "Prices rise because demand grows while supply stays fixed"
REFUSED = {
    "RLVR-IFeval": (
        [
            {
                "messages": [{"role": "user", "content": "Whisper."}],
                "ground_truth": '{"func_name": "validate_lowercase", "N": null}',
            }
        ],
        "only a reward function could check",
    ),
    "knights-and-knaves": (
        [{"question": "Who lies?", "names": ["Al", "Bo"], "solution": [True, False]}],
        "only a reward function could check",
    ),
    "Logic-RL": ([verl("Who lies?", KNIGHTS)], "only a reward function could check"),
    "WebInstruct-verified, in words": (
        [{"question": "Why do prices rise?", "answer": ESSAY, "answer_type": "String"}],
        "golds are sentences",
    ),
    "Countdown, with its numbers in a column": (
        [{"prompt": "Make 19 from [3, 4, 7].", "target": 19, "nums": [3, 4, 7]}],
        "a target that the question states",
    ),
    "Countdown, with its numbers only in the question": (
        [
            {"prompt": f"Use {n}, 4 and 7 to make {4 * n + 7}, as in 1 + 2.", "answer": 4 * n + 7}
            for n in range(8)
        ],
        "stands at the same place in its question",
    ),
    "a program with no tests": ([{"question": "Double it.", "solution": DOUBLE}], "is a program"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_math_grader_would_misjudge_asks_for_a_reward_function(read, tmp_path, name):
    rows, cause = REFUSED[name]
    with pytest.raises(UserError, match=cause) as refusal:
        read(*rows)
    assert "reward function" in str(refusal.value)
    capabilities = allowing(tmp_path, "def mine(completions): return [1]", "mine")
    assert len(read(*rows, capabilities=capabilities, reward="mine")) == len(rows)


def test_a_question_that_only_happens_to_hold_its_answer_is_kept(read):
    largest = [
        {"question": f"Largest of {n}, 4, 2?", "answer": max(n, 4), "values": [n, 4, 2]}
        for n in range(9)
    ]
    assert len(read(*largest)) == 9


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "q", "answer": r"\frac{1}{"}, "math grader fails on 1 of 1"),
        pytest.param(
            {"text": "q", "test_list": ["assert f(1)"]}, "anything may earn it", marks=needs_sandbox
        ),
    ],
)
def test_a_guessed_grader_is_tried_and_a_named_one_is_only_reported(read, row, cause):
    def check(**keys):
        sample = GoldSample(0, CAPABILITIES)
        sample.offer(*read(row, **keys))
        return sample.check()

    with pytest.raises(UserError, match=cause):
        check()
    assert check(reward="code" if "text" in row else "math")[0].startswith("0 of 1")


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ("['a', \"b'\"]", "a\x1fb'"),
        ("['1' '2']", "1\x1f2"),
        (r"['\\frac{1}{2}']", r"\frac{1}{2}"),
        (r"['\frac{1}{2}']", r"\frac{1}{2}"),
        ("{'target': ['x']}", "x"),
        ("[1, 2]", "[1, 2]"),
        (r"\{1, 2\}", r"\{1, 2\}"),
    ],
)
def test_golds_that_were_saved_as_text(read, gold, expected):
    assert read({"question": "q", "answer": gold})[0].answer == expected


GOOD = {"question": "q", "answer": 1}


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q"},
        {"question": "", "answer": 1},
        {"question": "q", "answer": "[]"},
        {"question": "q", "answer": "#N/A"},
        {"question": "Find x in <image>.", "answer": 1},
        {"question": "q", "test_list": []},
        {"question": "q", "test": "", "solution": DOUBLE},
        {"question": "q", "test": "import pandas\ndef test_a(): assert f()"},
        {"question": "q", "test": "from solution import f\ndef test_a(capsys): assert f()"},
        {"question": "q", "test": "import pytest\n@pytest.fixture\ndef a(): 1\ndef test_a(): f()"},
        {"question": "q", "choices": ["a", "b"], "answer": "c"},
    ],
)
def test_a_few_rows_that_nobody_could_earn_are_named_and_left_out(read, caplog, row):
    assert len(read(GOOD, row, GOOD, row, GOOD)) == 3
    assert "line 2: left out, as is line 4, because" in caplog.text


def test_a_source_that_is_mostly_such_rows_is_refused(read):
    with pytest.raises(UserError, match=r"line 2: 'answer' is empty \(2 of 3 rows"):
        read(GOOD, *[{"question": "q", "answer": ""}] * 2)


@pytest.mark.parametrize(
    "columns",
    [
        {"option_a": "x", "option_b": "y", "answer": "B"},
        {"choice1": "x", "choice2": "y", "answer": 2},
        {"opa": "x", "opb": "y", "opc": None, "answer": 1},
    ],
)
def test_choices_may_each_have_a_column(read, columns):
    (problem,) = read({"question": "q"} | columns)
    assert (problem.question, problem.answer) == ("q\n\nA. x\nB. y", "B\x1fy")


def test_the_right_choice_has_no_usual_place(read):
    rows = [
        SCIQ | {"question": "q", "correct_answer": "1", "distractor1": "y" * (n + 1)}
        for n in range(40)
    ]
    problems = read(*rows)
    assert {each.answer for each in problems} == {f"{letter}\x1f1" for letter in "ABCD"}
    assert all(f"{each.answer[0]}. 1" in each.question for each in problems)


HEAD = "import pytest, unittest\nfrom solution import half\n"
SUITES = {
    "approx": "def test_a():\n    assert [half(0.3)] == pytest.approx([0.15])",
    "raises": "def test_a():\n    with pytest.raises(TypeError, match='unsup'):\n        half('a')",
    "parametrize": "@pytest.mark.parametrize('x, y', [(0, 0), (4, 2)])\n"
    "def test_a(x, y):\n    assert half(x) == y",
    "a class": "class TestIt:\n    def test_a(self):\n        assert half(4) == 2",
    "unittest": "class A(unittest.TestCase):\n"
    "    def test_a(self):\n        self.assertEqual(half(4), 2)",
    "the second": "def test_a():\n    assert half(0) == 0\ndef test_b():\n    assert half(4) == 2",
}


@needs_sandbox
@pytest.mark.parametrize("name", SUITES)
def test_tests_for_pytest_or_unittest_are_all_run(read, grade, name):
    (problem,) = read({"question": "Write half(x).", "test": HEAD + SUITES[name]})
    assert grade(problem, "def half(x): return x / 2", "def half(x): return 0", "") == [1, 0, 0]


@needs_sandbox
@pytest.mark.parametrize(
    "row",
    [
        {"test": "import solution\ndef test_a():\n    assert solution.half(4) == 2"},
        {"test": "from solution import *\ndef test_a():\n    assert half(4) == 2"},
        {"test": f"import unittest\n{SUITES['unittest']}", "entry_point": "half"},
    ],
)
def test_a_suite_finds_the_solution_in_each_way(read, grade, row):
    (problem,) = read({"question": "Halve it."} | row)
    assert "half(" in problem.question
    assert grade(problem, "def half(x): return x / 2", "def half(x): return 0") == [1, 0]
