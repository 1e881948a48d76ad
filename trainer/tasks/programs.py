"""The schemas in which code tasks are published. Every function raises `ValueError`."""

import base64
import pickletools
import re
import textwrap
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from node.rewards.code import Tests
from node.runtime.logs import warn_once
from trainer.tasks import asserts
from trainer.tasks.cells import Cells, Unearnable, Unusable, cell, first_cell, prose
from trainer.tasks.code_tests import decoded, from_cases, texts
from trainer.tasks.rows import MAX_DOCUMENT_SIZE, MAX_ROW_SIZE

_TASK_TYPES = {"verifiable_math": "math", "verifiable_code": "code", "prime_rl_code": "code"}
_REFERENCES = ("canonical_solution", "gold_standard_solution", "code", "completion", "solution")
_TRUTHS = ("reward_model.ground_truth", "ground_truth", "input_output")
# These hold tests only if their text shows it: a column `test` may also name a row's split.
_MAYBE_TESTS = ("test", "tests", "test_cases", "unit_tests", "test_code")
_LOOKS_LIKE_CASES = re.compile(
    r"""\W*(?:inputs?|outputs?|fn_name|assert_case|type\W+(?:stdin_stdout|function_call))\\*["']"""
)
_STATEMENT = {"input_format": "Input", "output_format": "Output", "note": "Note"}
_CONTEST_TESTS = ("public_tests", "private_tests", "generated_tests")
_CONTEST_PYTHON_3 = 3
# In JSON a text may take half as much again.
_MAX_TESTS_SIZE = MAX_ROW_SIZE // 2


@dataclass(frozen=True)
class Program:
    """A code task. `hints` are what the prompt must say for the tests to find the solution."""

    tests: Tests
    reference: str | None
    hints: list[str]


def program_in(cells: Cells, prompt: str, column: str | None = None) -> Program | None:
    """The code task in a row, if it is one. A `column` that is named holds the test cases."""
    reference = first_cell(cells, _REFERENCES)
    reference = reference if isinstance(reference, str) else _contest_solution(cells)
    named = _of_truth(decoded(cell(cells, column)), reference or "") if column else None
    tests = named or _tests_in(cells, reference or "")
    if not tests:
        return None
    if starter := cell(cells, "starter_code"):
        code = str(starter).rstrip()
        hints = [] if code in prompt else [f"Use this code:\n```python\n{code}\n```"]
    else:
        names = tests.solution_names
        is_shown = all(re.search(rf"\b{re.escape(name)} *[(:`]", prompt) for name in names)
        lines = "\n".join(asserts.interface(tests, reference or "") or names)
        hints = [] if is_shown else [f"The tests call:\n{lines}"]
    parts = ((title, prose(cell(cells, name))) for name, title in _STATEMENT.items())
    if cell(cells, "official_tests") is not None:
        hints[:0] = [f"{title}:\n{text}" for title, text in parts if text not in prompt]
    return Program(tests, reference, hints)


def _tests_in(cells: Cells, reference: str) -> Tests | None:
    info = verification_info(cells)
    if info is not None:
        if not is_code_info(cells, info):
            return None
        language = info.get("language") or "python"
        if str(language).lower() not in ("python", "python3"):
            raise Unearnable(f"the tests are for {language}, and only Python is run")
        return _fitted(from_cases(info.get("test_cases")))
    function = cell(cells, "entry_point")
    test = cell(cells, "test")
    listed = cell(cells, "test_list")
    if listed is not None or (function and test):
        code = [cell(cells, "test_setup_code"), *texts(listed or [], "test_list")]
        code += [*texts(cell(cells, "challenge_test_list") or [], "challenge_test_list"), test]
        setup = "\n".join(texts(cell(cells, "test_imports") or [], "test_imports"))
        given = str(cell(cells, "prompt"))
        if function and listed is None and "\n" in given and asserts.is_python(given):
            setup = given
        return asserts.tests_from(
            [str(e) for e in code if e], setup, str(function or ""), reference
        )
    if cell(cells, "public_test_cases") is not None:
        return _of_live_code_bench(cells, ("public_test_cases", "private_test_cases"))
    if cell(cells, "official_tests") is not None:
        return _of_codeforces(cells)
    if first_cell(cells, _CONTEST_TESTS) is not None:
        return _of_code_contests(cells)
    truth = first_cell(cells, _TRUTHS)
    is_code = str(cell(cells, "ability")).lower() in ("code", "coding")
    if truth is not None and (is_code or _LOOKS_LIKE_CASES.match(str(truth))):
        return _of_truth(decoded(truth), reference)
    for name in _MAYBE_TESTS:
        if tests := _if_tests(cells, name, reference):
            return tests
    return None


def _if_tests(cells: Cells, name: str, reference: str) -> Tests | None:
    value = cell(cells, name)
    text = str(value)
    if _LOOKS_LIKE_CASES.match(text):
        if "testtype" in text:
            return _of_live_code_bench(cells, (name,))
        return _of_truth(decoded(value), reference)
    if not re.search(r"(?:\b|\\n)assert|\bdef test", text):
        return None
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return asserts.tests_from([value], "", "", reference)
    return asserts.tests_from(
        [textwrap.dedent(each) for each in texts(value, name)], "", "", reference
    )


def verification_info(cells: Cells) -> Cells | None:
    """That of INTELLECT-2's and GENESYS's rows."""
    info = cell(cells, "verification_info")
    if info is None or isinstance(info, dict):
        return info
    info = decoded(info)
    if isinstance(info, dict):
        return info
    raise ValueError("verification_info must hold an object")


def is_code_info(cells: Cells, info: Cells) -> bool:
    named = cell(cells, "task_type")
    if not named:
        return "test_cases" in info
    if str(named) not in _TASK_TYPES:
        raise Unearnable(f"task_type {named!r} is not one of {', '.join(_TASK_TYPES)}")
    return _TASK_TYPES[named] == "code"


def _of_truth(truth: Any, reference: str) -> Tests:
    code = truth.get("assert_case") if isinstance(truth, dict) else truth
    if isinstance(code, list) and code and all(isinstance(each, str) for each in code):
        return asserts.tests_from(code, "", "", reference)
    return _fitted(from_cases(truth))


def _of_live_code_bench(cells: Cells, columns: tuple[str, ...]) -> Tests:
    metadata = decoded(cell(cells, "metadata") or {})
    function = metadata.get("func_name") if isinstance(metadata, dict) else None
    cases = []
    for name in columns:
        found = decoded(_unpacked(cell(cells, name) or []))
        if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
            raise ValueError(f"{name} must hold a list of test cases")
        cases += found
    if not function and any(case.get("testtype") == "functional" for case in cases):
        raise ValueError("the tests call a function, and metadata has no func_name")
    return _fitted(from_cases([case | {"fn_name": function} for case in cases]))


def _unpacked(value: Any) -> Any:
    """Private tests are a pickled text, compressed. The pickle is only read, and never run."""
    if not isinstance(value, str) or not value.startswith("eJ"):
        return value
    with suppress(ValueError, zlib.error, StopIteration):
        pickled = zlib.decompressobj().decompress(base64.b64decode(value), MAX_DOCUMENT_SIZE)
        return next(text for op, text, _ in pickletools.genops(pickled) if "UNICODE" in op.name)
    raise ValueError(f"the packed tests are damaged, or over {MAX_DOCUMENT_SIZE} bytes long")


def _of_codeforces(cells: Cells) -> Tests:
    """As open-r1 publishes them."""
    if cell(cells, "generated_checker"):
        raise Unusable("it has several right outputs, which only its own checker can tell")
    if cell(cells, "interaction_format") or cell(cells, "input_mode") not in (None, "stdio"):
        raise Unusable("it is interactive or uses files, and tests use the standard streams")
    cases = decoded(cell(cells, "official_tests"))
    if not cases:
        raise Unusable("it has no tests")
    return _fitted(from_cases(cases))


def _of_code_contests(cells: Cells) -> Tests:
    if first_cell(cells, ("input_file", "output_file")):
        raise Unusable("it reads or writes files, and tests use the standard streams")
    sets = [decoded(cell(cells, name) or {}) for name in _CONTEST_TESTS]
    cases: list[Any] = []
    for each in sets:
        if isinstance(each, dict):
            sides = [texts(each.get(side) or [], side) for side in ("input", "output")]
            if len(sides[0]) != len(sides[1]):
                raise ValueError("the tests need an output for each input")
            each = [{"input": given, "output": due} for given, due in zip(*sides, strict=True)]
        cases += each if isinstance(each, list) else [each]
    if not cases:
        raise Unusable("it has no tests")
    return _fitted(from_cases(cases))


def _contest_solution(cells: Cells) -> str | None:
    languages, solutions = (cell(cells, f"solutions.{name}") for name in ("language", "solution"))
    if not (isinstance(languages, list) and isinstance(solutions, list)):
        return None
    pairs = zip(languages, solutions, strict=False)
    return next((str(code) for each, code in pairs if each in (_CONTEST_PYTHON_3, "PYTHON3")), None)


def _fitted(tests: Tests) -> Tests:
    """The tests without their largest cases, if all would not fit in a task."""
    sizes = [len(given) + len(due) for given, due in zip(tests.inputs, tests.outputs, strict=True)]
    kept = []
    total = 0
    for number in sorted(range(len(sizes)), key=sizes.__getitem__):
        total += sizes[number]
        if total <= _MAX_TESTS_SIZE:
            kept.append(number)
    if not kept:
        raise Unusable(f"each of its tests is over {_MAX_TESTS_SIZE} characters long")
    if len(kept) < len(sizes):
        warn_once(f"a task's tests beyond {_MAX_TESTS_SIZE} characters are left out, largest first")
    inputs, outputs = ([side[n] for n in sorted(kept)] for side in (tests.inputs, tests.outputs))
    return Tests(1, tests.form, inputs, outputs, tests.function)
