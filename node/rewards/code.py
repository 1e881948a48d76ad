"""Whether a program passes all of a task's tests. Expected values never enter its sandbox."""

import json
import math
import re
import subprocess
import time
from typing import Any, Literal

import msgspec

from node.rewards.answers import after_thinking, program
from node.rewards.runner import call_line, restored
from node.rewards.sandbox import MAX_OUTPUT, holding, sandboxed

_RUN_SECONDS, _TASK_SECONDS = 6.0, 60.0
_TOLERANCE = 1e-6


class Tests(msgspec.Struct, frozen=True, omit_defaults=True):
    """A code task's `answer`, as JSON.

    stdio    `inputs` and `outputs` are texts
    calls    they are JSON: the list of `function`'s arguments, and what it returns
    asserts  `inputs` is the test code, which follows `setup`. A completion may continue `setup`.
    """

    version: Literal[1]
    form: Literal["stdio", "calls", "asserts"]
    inputs: list[str]
    outputs: list[str] = []
    function: str = ""
    setup: str = ""


def grade_code(completion: str, answer: str) -> float | None:
    """None if it ran out of time."""
    tests, code = msgspec.json.decode(answer, type=Tests), program(after_thinking(completion))
    passes = {"stdio": _stdio, "calls": _calls, "asserts": _asserts}[tests.form]
    try:
        return float(passes(code, tests))
    except subprocess.TimeoutExpired:
        return None


def _stdio(code: str, tests: Tests) -> bool:
    deadline = time.monotonic() + _TASK_SECONDS
    for given, expected in zip(tests.inputs, tests.outputs, strict=True):
        output = _run("script", code, given, min(_RUN_SECONDS, deadline - time.monotonic()))
        if output is None or not _same(_words(output), _words(expected)):
            return False
    return True


def _calls(code: str, tests: Tests) -> bool:
    calls = "".join(call_line(tests.function, json.loads(each), {}) for each in tests.inputs)
    output = _run("serve", code, calls, min(_TASK_SECONDS, _RUN_SECONDS + len(tests.inputs) / 2))
    try:
        # Through JSON again, so that tuples and numeric keys compare as the data set has them.
        lines = (output or "").splitlines()[1:]
        results = [json.loads(json.dumps(restored(json.loads(line)))) for line in lines]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return False
    expected = [json.loads(each) for each in tests.outputs]
    # Some data sets wrap every expected value in a list.
    return _same(results, expected) or _same([[each] for each in results], expected)


def _asserts(code: str, tests: Tests) -> bool:
    whole = not tests.function or re.search(rf"^def {re.escape(tests.function)}\b", code, re.M)
    sources = [tests.setup, code] if whole else [tests.setup + code]
    test: dict[str, object] = {
        "mode": "test",
        "setup": [tests.setup],
        "code": tests.inputs,
        "function": tests.function,
    }
    serve: dict[str, object] = {"mode": "serve", "code": sources}
    with sandboxed(serve, subprocess.PIPE, subprocess.PIPE) as solution:
        assert solution.stdin
        assert solution.stdout
        with sandboxed(test, solution.stdout, solution.stdin) as tester:
            return tester.wait(_RUN_SECONDS) == 0


def _run(mode: str, code: str, given: str, seconds: float) -> str | None:
    """What it wrote, or None if it failed."""
    with holding(given.encode()) as stdin, holding() as stdout:
        with sandboxed({"mode": mode, "code": [code]}, stdin, stdout) as process:
            if process.wait(seconds):
                return None
        stdout.seek(0)
        return stdout.read(MAX_OUTPUT).decode(errors="replace")


def _words(text: str) -> list[list[str]]:
    return [words for line in text.splitlines() if (words := line.split())]


def _same(got: Any, expected: Any) -> bool:
    """Exact, except where a fraction is expected."""
    if got == expected:
        return True
    if isinstance(got, list) and isinstance(expected, list):
        return len(got) == len(expected) and all(map(_same, got, expected))
    is_fraction = isinstance(expected, str) and re.fullmatch(r"-?\d+\.\d+", expected)
    if type(got) is not bool and (is_fraction or isinstance(expected, float)):
        try:
            return math.isclose(float(got), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        except (ValueError, TypeError, OverflowError):
            return False
    return False
