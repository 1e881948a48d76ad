"""Whether a program passes all of a task's tests. Expected values never enter its sandbox."""

import json
import math
import re
import subprocess
from decimal import Decimal
from typing import Any, Literal

import msgspec

from node.rewards.answers import after_thinking
from node.rewards.inside.values import Crossing
from node.rewards.meter import Meter, OutOfTime
from node.rewards.sandbox import output_of, sandboxed

_RUN_SECONDS = 6.0
_TASK_SECONDS = 60.0
_TOLERANCE = 1e-6
_FENCE = re.compile(r"(?m)(^[ \t]*+)?```[ \t]*+([\w+-]*+)[^\n`]*+\n((?s:.*?))```")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,3})?")


class Tests(msgspec.Struct, frozen=True, omit_defaults=True):
    """A code task's `answer`, as JSON.

    stdio    `inputs` and `outputs` are texts
    calls    they are JSON: the list of `function`'s arguments, and what it returns
    asserts  `inputs` is the test code, which follows `setup` and takes `names` from the solution.
             A completion may continue `setup`.
    suite    the same, but the code only defines tests, as for pytest or unittest
    """

    version: Literal[1]
    form: Literal["stdio", "calls", "asserts", "suite"]
    inputs: list[str]
    outputs: list[str] = []
    function: str = ""
    setup: str = ""
    names: list[str] = []

    @property
    def solution_names(self) -> list[str]:
        """All that the solution must define."""
        return self.names or ([self.function] if self.function else [])


def grade_code(completion: str, answer: str) -> float | None:
    """None if it ran out of time. Raises `RewardFailed` if the machine did not let it run."""
    tests = msgspec.json.decode(answer, type=Tests)
    passes = {"stdio": _stdio, "calls": _calls, "asserts": _asserts, "suite": _asserts}[tests.form]
    try:
        return float(passes(_program(after_thinking(completion), tests), tests))
    except OutOfTime:
        return None


def _defines(code: str, tests: Tests) -> bool:
    name = "|".join(map(re.escape, tests.solution_names))
    return bool(re.search(rf"(?m)^(?:(?:def|class) (?:{name}|Solution)\b|(?:{name}) *=)", code))


def _program(text: str, tests: Tests) -> str:
    """Of the Python blocks, or else of the plain ones, the last that could be the solution.

    One that follows it may only show its use. With no block, the text itself is the program.
    """
    fences = _FENCE.findall(text)
    for languages in (("python", "python3", "py", "py3"), ("",)):
        blocks = [
            re.sub(rf"(?m)^{indent}", "", code)
            for indent, language, code in fences
            if language.lower() in languages
        ]
        if tests.form == "stdio":
            fitting = [each for each in blocks if re.search(r"input|stdin|(open|read)\(0", each)]
        else:
            fitting = [each for each in blocks if _defines(each, tests)]
        if blocks:
            return str((fitting or blocks)[-1])
    return text


def _stdio(code: str, tests: Tests) -> bool:
    left = _TASK_SECONDS
    for given, expected in zip(tests.inputs, tests.outputs, strict=True):
        meter = Meter(min(_RUN_SECONDS, left))
        output = output_of({"mode": "script", "code": [code]}, given, meter)
        # A meter sees more of a short run on a busy machine, so only whole seconds add up.
        left -= int(meter.spent)
        if output is None or not _same(_words(output), _words(expected), is_printed=True):
            return False
    return True


def _calls(code: str, tests: Tests) -> bool:
    crossing = Crossing()
    calls = [crossing.plain(["call", tests.function, json.loads(e), {}]) for e in tests.inputs]
    seconds = min(_TASK_SECONDS, _RUN_SECONDS + len(calls) / 2)
    output = output_of(_serving(code, tests), "\n".join(map(json.dumps, calls)), Meter(seconds))
    try:
        replies = [crossing.restored(json.loads(line)) for line in (output or "").splitlines()]
        # Through JSON again, so that tuples and numeric keys compare as the data set has them.
        results = json.loads(json.dumps([result for _, result, _ in replies]))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return False
    expected = [json.loads(each) for each in tests.outputs]
    # Some data sets wrap every expected value in a list.
    return _same(results, expected) or _same([[each] for each in results], expected)


def _asserts(code: str, tests: Tests) -> bool:
    serve = _serving(code, tests)
    test = serve | {"mode": "test", "code": tests.inputs, "is_suite": tests.form == "suite"}
    # Published suites of a hundred cases are one long text.
    seconds = min(_TASK_SECONDS, _RUN_SECONDS + sum(map(len, tests.inputs)) / 500)
    with sandboxed(serve, subprocess.PIPE, subprocess.PIPE) as solution:
        assert solution.process.stdin
        assert solution.process.stdout
        with sandboxed(test, solution.process.stdout, solution.process.stdin) as tester:
            return tester.succeeds(Meter(seconds), solution)


def _serving(code: str, tests: Tests) -> dict[str, object]:
    names = tests.solution_names
    continues = tests.function and not _defines(code, tests)
    bound = " ".join(re.findall(r"(?m)^from .*|^\w+(?= *=)", code))
    return {
        "mode": "serve",
        "setup": [with_body(tests.setup)],
        "code": [tests.setup + code if continues else code],
        "names": names,
        "imported": [name for name in names if name in re.findall(r"\w+", bound)],
    }


def with_body(setup: str) -> str:
    """A prompt may end in the first line of the function that is asked for."""
    opened = re.search(r"(?m)^([ \t]*)(?:def|class) .*:\s*\Z", setup)
    return f"{setup.rstrip()}\n{opened[1]}    pass\n" if opened else setup


def _words(text: str) -> list[list[str]]:
    lines = (line.split() for line in text.splitlines())
    return [words for words in lines if words]


def _same(got: Any, expected: Any, is_printed: bool = False) -> bool:
    if got == expected:
        return True
    if isinstance(got, list) and isinstance(expected, list):
        pairs = zip(got, expected, strict=False)
        return len(got) == len(expected) and all(_same(a, b, is_printed) for a, b in pairs)
    if isinstance(got, dict) and isinstance(expected, dict):
        return got.keys() == expected.keys() and all(_same(got[k], expected[k]) for k in got)
    if is_printed:
        return _is_near(got, expected)
    return (
        type(got) in (int, float)
        and type(expected) is float
        and _is_near(repr(got), repr(expected))
    )


def _is_near(got: str, expected: str) -> bool:
    """A whole number must be met exactly, and a fraction to a millionth of itself.

    A small one need only be met as far as it is printed, if that is six places or more.
    """
    form = _NUMBER.fullmatch(expected)
    if not (form and _NUMBER.fullmatch(got)):
        return False
    ours, theirs = Decimal(got), Decimal(expected)
    if ours == theirs or not any(form.groups()):
        return ours == theirs
    last_place = min(_TOLERANCE, 10.0 ** min(0, int(theirs.as_tuple().exponent)) / 2)
    is_finite = math.isfinite(ours) and math.isfinite(theirs)
    return is_finite and math.isclose(ours, theirs, rel_tol=_TOLERANCE, abs_tol=last_place)
