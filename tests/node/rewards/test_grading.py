import subprocess
import sys
from contextlib import closing

import pytest

from node.rewards import grading
from node.rewards.grading import Graders
from node.rewards.scores import RewardFailed


@pytest.fixture(scope="module")
def grader():
    grader = Graders()
    yield grader
    grader.close()


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "expected"),
    [
        ("number", "75.", "75", 1),
        ("number", "750", "75", 0),
        ("number", " 75", "75", 0),
        ("math", "She sold 48 + 24 = 72 clips.", "72", 1),
        ("math", "So it is 1080 dollars", "1,080", 1),
        ("math", r"\boxed{0.5}", r"\frac{1}{2}", 1),
        ("math", r"<think>\boxed{72}</think> 71", "72", 0),
        ("math", "", "72", 0),
        ("math", r"<think>so it is \boxed{72}", "72", 0),
        ("math", r"<think>\boxed{71}</think> \boxed{72}", "72", 1),
        ("math", r"\boxed{71} or \boxed{72}", "72", 0),
        ("math", r"\boxed{72}. Or else it could be\n\n\boxed{71}", "72", 0),
        ("math", r"\boxed{71 \text{ or } 72}", "72", 0),
        ("math", r"\boxed{71, 72}", "72", 0),
        ("math", "The answer is 72 or maybe 71.", "72", 0),
        ("math", "It is one of 70, 71, 72", "72", 0),
        ("math", r"\boxed{0.5}, that is \boxed{\frac12}", "1/2", 1),
        ("math", r"\boxed{-2} and \boxed{1}", "1, -2", 1),
        ("math", "The answer is 3/4", "0.75", 1),
        ("math", r"\boxed{6}", "5\x1f6", 1),
        ("majority", "1121", "1", 1),
        ("majority", "1122", "1", 0),
    ],
)
def test_rewards(grader, reward, completion, answer, expected):
    assert grader.grade(reward, [completion], answer) == [expected]


def test_a_power_tower_times_out_and_the_next_answer_is_graded(monkeypatch):
    monkeypatch.setattr(grading, "_MATH_SECONDS", 0.5)
    with closing(Graders(parallel=1)) as graders:
        assert graders.grade("math", [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{1}"], "1") == [None, 1]


def test_a_run_of_another_version_is_not_graded_by_this_one():
    graders = Graders(version=1)
    assert graders.grade("number", ["1"], "1") == [1]
    with pytest.raises(RewardFailed, match="graded by version 1 of the graders"):
        graders.grade("math", ["1"], "1")


def test_a_models_text_never_reaches_eval():
    script = """if True:
        import builtins
        from node.rewards.math.checker import MathChecker
        checker, stock = MathChecker(60), builtins.eval
        def spy(code, *spaces):
            assert "77177" not in repr(getattr(code, "co_consts", code)), print("evaluated")
            return stock(code, *spaces)
        builtins.eval = spy
        texts = ["so 77177/2 + 1", "$x_{77177} + \\\\text{f(77177)}$"]
        print([checker.grade(text, "38589.5") for text in texts])
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[1.0, 0.0]\n", result.stderr
