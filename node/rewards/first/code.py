"""Whether a program passes all of a task's tests. Expected values never enter its sandbox."""

import json
import math
import re
import subprocess
import time
from typing import Any

import msgspec

from node.rewards.answers import after_thinking
from node.rewards.code import Tests
from node.rewards.inside.first import call_line, restored
from node.rewards.sandbox import output_of, sandboxed

_RUN_SECONDS, _TASK_SECONDS = 6.0, 60.0
_TOLERANCE = 1e-6
_FENCE = re.compile(r"```([\w+-]*)[ \t]*\r?\n(.*?)```", re.DOTALL)


def grade_code(completion: str, answer: str) -> float | None:
    """None if it ran out of time."""
    tests, code = msgspec.json.decode(answer, type=Tests), _program(after_thinking(completion))
    passes = {"stdio": _stdio, "calls": _calls, "asserts": _asserts}[tests.form]
    try:
        return float(passes(code, tests))
    except subprocess.TimeoutExpired:
        return None


def _program(text: str) -> str:
    """The last Python fence, or else the last plain one, or else the text itself."""
    fences = _FENCE.findall(text)
    for languages in (("python", "python3", "py"), ("",)):
        if codes := [code for language, code in fences if language.lower() in languages]:
            return str(codes[-1])
    return text


def _stdio(code: str, tests: Tests) -> bool:
    deadline = time.monotonic() + _TASK_SECONDS
    for given, expected in zip(tests.inputs, tests.outputs, strict=True):
        output = output_of(
            {"runner": "first", "mode": "script", "code": [code]},
            given,
            min(_RUN_SECONDS, deadline - time.monotonic()),
        )
        if output is None or not _same(_words(output), _words(expected)):
            return False
    return True


def _calls(code: str, tests: Tests) -> bool:
    calls = "".join(call_line(tests.function, json.loads(each), {}) for each in tests.inputs)
    output = output_of(
        {"runner": "first", "mode": "serve", "code": [code]},
        calls,
        min(_TASK_SECONDS, _RUN_SECONDS + len(tests.inputs) / 2),
    )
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
        "runner": "first",
        "mode": "test",
        "setup": [tests.setup],
        "code": tests.inputs,
        "function": tests.function,
    }
    serve: dict[str, object] = {"runner": "first", "mode": "serve", "code": sources}
    with sandboxed(serve, subprocess.PIPE, subprocess.PIPE) as solution:
        assert solution.stdin
        assert solution.stdout
        with sandboxed(test, solution.stdout, solution.stdin) as tester:
            return tester.wait(_RUN_SECONDS) == 0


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
