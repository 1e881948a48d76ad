"""The published forms of a code task's tests, as `node.rewards.code.Tests`.

Every function raises `ValueError` with the cause.
"""

import ast
import json
from typing import Any

from node.rewards.code import Tests
from node.runtime.nesting import TOO_DEEP, parse_json, shallow
from trainer.tasks.cells import Unearnable


def decoded(value: Any) -> Any:
    """Data sets hold structures as JSON, as JSON within JSON, or as a Python literal."""
    while isinstance(value, str):
        try:
            value = json.loads(value)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        except ValueError:
            try:
                value = ast.literal_eval(value.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                raise ValueError(f"{value[:40]!r} is neither JSON nor a Python literal") from None
    return shallow(value)


def texts(value: Any, name: str) -> list[str]:
    items = decoded(value)
    if not isinstance(items, list | tuple | set):
        raise ValueError(f"{name} must hold a list")
    return [str(each) for each in items]


def from_cases(cases: Any) -> Tests:
    """INTELLECT-2's `{inputs, outputs, fn_name}`, or GENESYS's list of `{input, output, ...}`."""
    cases = decoded(cases)
    if isinstance(cases, list) and all(isinstance(case, dict) for case in cases):
        if not all("input" in case and "output" in case for case in cases):
            raise Unearnable("a test case lacks its input or output")
        names = {
            case.get("fn_name") if case.get("type") != "stdin_stdout" else None for case in cases
        }
        if len(names) > 1:
            raise Unearnable("the test cases are of several kinds")
        sides = {f"{side}s": [case[side] for case in cases] for side in ("input", "output")}
        cases = {**sides, "fn_name": names.pop() if names else None}
    inputs = cases.get("inputs") if isinstance(cases, dict) else None
    if not isinstance(inputs, list):
        raise Unearnable("test_cases must hold inputs and outputs")
    outputs = cases.get("outputs")
    if not isinstance(outputs, list) or not 0 < len(inputs) == len(outputs):
        raise Unearnable("test_cases needs at least one input, and an output for each")
    function = cases.get("fn_name")
    if not function:
        return Tests(1, "stdio", list(map(_stream, inputs)), list(map(_stream, outputs)))
    calls = [_call(given, expected) for given, expected in zip(inputs, outputs, strict=True)]
    return Tests(
        1, "calls", [each[0] for each in calls], [each[1] for each in calls], str(function)
    )


def from_asserts(asserts: list[str], setup: str = "", function: str = "") -> Tests:
    if not any(each.strip() for each in asserts):
        raise Unearnable("the task has no tests")
    for source in (setup, *asserts):
        try:
            ast.parse(source)
        except SyntaxError as error:
            raise Unearnable(f"the task's own code is not Python ({error})") from None
        except (RecursionError, MemoryError):  # The parser reports its full stack as either.
            raise ValueError("the task's own code is nested too deeply for Python") from None
    return Tests(1, "asserts", asserts, function=function, setup=setup)


def _stream(value: Any) -> str:
    return "\n".join(map(_stream, value)) if isinstance(value, list) else str(value)


def _call(given: Any, expected: Any) -> tuple[str, str]:
    """Arguments are a list, or one JSON value a line; then the expected value is JSON too."""
    try:
        if isinstance(given, str):
            given = [parse_json(line) for line in given.split("\n") if line.strip()]
            expected = parse_json(expected) if isinstance(expected, str) else expected
        return json.dumps(list(given)), json.dumps(expected)
    except (json.JSONDecodeError, TypeError) as error:
        raise Unearnable(f"a call's arguments or result are not JSON ({error})") from None
