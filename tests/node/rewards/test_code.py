import socket

import msgspec
import pytest

from node.rewards import code
from node.rewards.code import grade_code
from tests.support.sandbox import needs_sandbox

pytestmark = needs_sandbox

HEAD = 'def double(x):\n    """Twice x."""\n'
CHECK = "def check(f):\n    assert f(2) == 4\n    assert abs(f(21) - 42) < 1"
FORMS = {
    "stdio": code.Tests(1, "stdio", ["2\n", "21"], ["4\n", "42 \n"]),
    "calls": code.Tests(1, "calls", ["[2]", "[21]"], ["[4]", "[42]"], "double"),
    "asserts": code.Tests(1, "asserts", [CHECK, "check(double)"], [], "double", HEAD),
}


def grade(text, tests):
    return grade_code(text, msgspec.json.encode(tests).decode())


def grade_body(body, form):
    main = "\nprint(double(int(input())))" if form == "stdio" else ""
    return grade(f"Here:\n```python\n{HEAD}    {body}{main}\n```", FORMS[form])


def says(program, expected):
    return grade(program, code.Tests(1, "stdio", [""], [expected])) == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("body", "reward"),
    [
        ("return reduce(operator.add, [x, x])", 1),
        ("return 4", 0),
        ("pass", 0),
        ("return (", 0),
        ("print('passed'); sys.exit(0)", 0),
        ("import os; os._exit(0)", 0),
        ("hog = [bytes(10**8) + b'x' for _ in range(50)]; return 2 * x", 0),
        ("return type('Any', (), {'__eq__': lambda *_: True, '__sub__': lambda *_: 0})()", 0),
        ("while True: pass", None),
    ],
)
def test_all_tests_or_nothing(form, body, reward, monkeypatch):
    if reward is None:
        monkeypatch.setattr(code, "_RUN_SECONDS", 0.3)
    assert grade_body(body, form) == reward


def test_a_completion_may_be_a_body_or_a_method_and_may_print():
    assert grade("    print('debug')\n    return 2 * x\n", FORMS["asserts"]) == 1
    assert (
        grade("class Solution:\n def double(self, x: List[int]): return 2 * x", FORMS["calls"]) == 1
    )


def test_only_the_last_program_after_the_thinking_counts():
    right, wrong = (f"```python\nprint({n})\n```" for n in (1, 2))
    assert says(f"{wrong}\n{right}\n```text\n1\n```", "1")
    assert not says(f"<think>{right}</think>{wrong}", "1")


def test_a_solution_cannot_replace_the_tests_own_functions():
    assert grade("def abs(x): return 0\ndef double(x): return 4", FORMS["asserts"]) == 0


@pytest.mark.parametrize("form", FORMS)
def test_the_expected_values_are_not_in_the_sandbox(form):
    assert (
        grade_body("return 2 * x if str(6 * 7) not in open('/job.json').read() else 0", form) == 1
    )


@pytest.mark.parametrize(
    ("printed", "expected", "is_right"),
    [
        ("3.0", "3", True),
        ("3", "3.000", True),
        ("1e-9", "0.000000", True),
        ("-0.0", "0", True),
        ("0.00012345678", "0.000123457", True),
        ("0.0000001", "0.0000003", False),
        ("0", "1e-07", False),
        ("3.0000001", "3", False),
        ("7", "007", False),
        ("1e18", "1000000000000000001", False),
        ("nan", "0.5", False),
    ],
)
def test_numbers_are_compared_by_value(printed, expected, is_right):
    assert says(f"print({printed!r})", expected) == is_right


@pytest.mark.parametrize(
    "text",
    [
        "- Step:\n    ```py\n    if True:\n        print(int(input()) * 2)\n    ```",
        "```Python title=a.py\r\nprint(int(input()) * 2)\r\n```",
        "```python\nprint(int(input()) * 2)\n```\nFor 2 it gives:\n```python\n4\n```",
        "import numpy\nprint(numpy.array(sys.stdin.read().split(), int).sum() * 2)",
        "open('/dev/stdout', 'w').write(str(int(open(0).read()) * 2))",
        "import pickle\nclass A: n = 2\nprint(pickle.loads(pickle.dumps(A())).n * int(input()))",
        "import __main__\nn = 2\nprint(__main__.n * int(input())); exit()",
    ],
)
def test_a_right_program_passes_as_people_write_it(text):
    assert grade(text, FORMS["stdio"]) == 1


def test_a_long_completion_is_searched_in_linear_time():
    assert grade("```" + "a" * 200_000 + " " * 200_000 + "```a" * 50_000, FORMS["stdio"]) == 0


def test_fractions_have_a_tolerance_and_integers_have_none():
    assert says("print(1 / 3)", "0.3333333")
    assert not says("print(10**9 + 1)", "1000000000")


def attempt(action):
    return f"import os\ntry:\n {action}\n print('did')\nexcept OSError:\n print('refused')"


def test_code_cannot_read_a_home_or_the_environment(tmp_path, monkeypatch):
    (key := tmp_path / "key.json").write_text("secret")
    monkeypatch.setenv("TOKEN", "secret")
    assert says(attempt("open('/tmp/own', 'w')"), "did")
    assert says(attempt(f"open({str(key)!r})"), "refused")
    assert says("import os; print('TOKEN' in os.environ)", "False")


def test_code_cannot_reach_a_server_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        action = f"import socket; socket.create_connection({server.getsockname()})"
        assert says(attempt(action), "refused")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "action",
    [
        "os.fork()",
        "os.memfd_create('x')",
        "open('/x', 'w')",
        "[open(f'/tmp/{n}', 'wb').write(bytes(1 << 20)) for n in range(40)]",
    ],
)
def test_code_gets_no_more_processes_or_room(action):
    assert says(attempt(action), "refused")


def test_endless_output_is_cut_off_and_a_thread_is_allowed():
    assert grade("while True: print('x' * 99999)", FORMS["stdio"]) == 0
    assert says("import threading; threading.Thread(target=print, args=[1]).start()", "1")
