import pytest

from node.rewards.grading import Grader


@pytest.fixture(scope="module")
def grader():
    grader = Grader()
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
    ],
)
def test_rewards(grader, reward, completion, answer, expected):
    assert grader.grade(reward, completion, answer) == expected


def test_a_power_tower_times_out_and_the_next_answer_is_graded(grader):
    assert grader.grade("math", r"\boxed{9^{9^{9^{9}}}}", "1") is None
    assert grader.grade("math", r"\boxed{1}", "1") == 1
