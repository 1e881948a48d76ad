"""From a row, in one of the schemas that data sets are published in, to a problem."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from node.errors import UserError
from node.protocol.run import is_plugin
from node.rewards.answers import ALTERNATIVE, boxes
from node.rewards.code import Tests
from node.runtime.documents.nesting import shallow
from trainer.config import SourceConfig
from trainer.tasks import code_tests
from trainer.tasks.problem import Problem, Turns
from trainer.tasks.rows import MAX_ROW_SIZE, DecimalComma, Row, Written, column_name

_PROMPTS = ("prompt", "question", "problem", "messages")
_ANSWERS = (
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "reward_model.ground_truth",
    "solution",
)
_GOLD_CODE = ("canonical_solution", "gold_standard_solution")
# 1.9E+01, 1 234 and full-width digits, which math-verify would misread. 2e-1 may hold Euler's e.
_SPREADSHEET_NUMBER = re.compile(
    r"-?(\d+(\.\d+)?(E[+-]?\d\d?|e[+-]\d\d)|\d{1,3}(\s\d{3})+(\.\d+)?|[\uff10-\uff19]+(\.\d+)?)"
)
# Numbers are written out in full, so that 1e-999999999 would fill a gigabyte.
_MAX_EXPONENT = 10_000
_TASK_TYPES = {"verifiable_math": "math", "verifiable_code": "code", "prime_rl_code": "code"}


def prompt_columns(source: SourceConfig) -> tuple[str, ...]:
    return (column_name(source.prompt_column),) if source.prompt_column else _PROMPTS


def cell(row: dict[str, Any], name: str) -> Any:
    """Names match in any case, and a dot reaches into an object. None if absent or blank."""
    if (value := row.get(name)) is None:
        values = [each for key, each in row.items() if column_name(key) == column_name(name)]
        value = values[0] if values else None
    if value is None and "." in name:
        outer, _, inner = name.rpartition(".")
        value = cell(parent, inner) if isinstance(parent := cell(row, outer), dict) else None
    return None if isinstance(value, str) and not value.strip() else value


def understand(row: Row, source: SourceConfig, grader: str | None) -> Problem:
    """`grader` is the label of the source's grader, or None to go by the row."""
    place, cells = row
    try:
        problem = _problem(shallow(cells), source, grader)
        if len(problem.question.encode()) + len(problem.answer.encode()) > MAX_ROW_SIZE:
            raise ValueError(f"the task is over {MAX_ROW_SIZE} bytes long")
    except ValueError as error:
        raise UserError(f"{place}: {error}") from error
    return problem


def _problem(cells: dict[str, Any], source: SourceConfig, grader: str | None) -> Problem:
    name = _column(cells, prompt_columns(source), "prompt_column")
    history, question = _prompt(prompt := _messages(cell(cells, name)), name)
    if grader and is_plugin(grader):
        others = {key: value for key, value in cells.items() if column_name(key) != name}
        answer = json.dumps(others | {"prompt": prompt}, default=str)
        return Problem(question, answer, grader, history=history)
    gold = next((text for key in _GOLD_CODE if isinstance(text := cell(cells, key), str)), None)
    found = None if source.answer_column else _verification(cells, prompt)
    if found is None and grader == "code":
        column = _column(cells, (source.answer_column or "test_cases",), "answer_column")
        found = code_tests.from_cases(cell(cells, column))
    if isinstance(found, Tests):
        if grader not in (None, "code"):
            raise ValueError(f"this is a code task, and the reward is {grader!r}")
        tests = msgspec.json.encode(found).decode()
        return Problem(question, tests, "code", history=history, gold=gold)
    if found is None:
        names = (source.answer_column,) if source.answer_column else _ANSWERS
        found = _answer(cell(cells, column := _column(cells, names, "answer_column")), column)
    first = found.partition(ALTERNATIVE)[0]
    gold = rf"\boxed{{{first}}}" if grader in (None, "math") else first
    return Problem(question, found, grader or "math", history=history, gold=gold)


def _verification(cells: dict[str, Any], prompt: Any) -> str | Tests | None:
    """What the schemas with more than a plain answer give."""
    if (info := cell(cells, "verification_info")) is not None:
        if not isinstance(info := code_tests.decoded(info), dict):
            raise ValueError("verification_info must hold an object")
        named = cell(cells, "task_type")
        kind = _TASK_TYPES.get(str(named)) if named else "code" if "test_cases" in info else "math"
        if kind is None:
            raise ValueError(f"task_type {named!r} is not one of {', '.join(_TASK_TYPES)}")
        if kind == "math":
            return _answer(info.get("ground_truth"), "ground_truth")
        if (language := info.get("language") or "python") not in ("python", "python3"):
            raise ValueError(f"the tests are for {language}, and only Python is run")
        return code_tests.from_cases(info.get("test_cases"))
    if (function := cell(cells, "entry_point")) and (test := cell(cells, "test")):
        return code_tests.from_asserts(
            [str(test), f"check({function})"], str(prompt), str(function)
        )
    if (asserts := cell(cells, "test_list")) is not None:
        imports = code_tests.texts(cell(cells, "test_imports") or [], "test_imports")
        return code_tests.from_asserts(code_tests.texts(asserts, "test_list"), "\n".join(imports))
    return None


def _column(cells: dict[str, Any], names: tuple[str, ...], key: str) -> str:
    """The first that the row has, even if it is empty: another column may mean something else."""
    present = {column_name(each) for each in cells}
    for name in names:
        if cell(cells, name) is not None:
            return name
        if column_name(name) in present:
            raise ValueError(f"{name!r} is empty")
    known = " or ".join(repr(name) for name in names[:4])
    raise ValueError(f"no {known} among the columns {[*cells]!r:.1000}; name one with {key}")


def _messages(value: Any) -> Any:
    """A table can hold a list of messages only as text."""
    looks_so = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)""", value)
    return code_tests.decoded(value) if looks_so else value


def _prompt(value: Any, name: str) -> tuple[Turns, str]:
    if not isinstance(value, list):
        return (), _text(value, name)
    if not value or not all(isinstance(each, dict) and each.get("role") for each in value):
        raise ValueError(f"{name!r} must be text, or a list of messages with role and content")
    *history, last = ((str(each["role"]), _text(each.get("content"), "content")) for each in value)
    if last[0] != "user":
        raise ValueError(f"the last message of {name!r} is the {last[0]}'s, and must be the user's")
    return tuple(history), last[1]


def _answer(value: Any, name: str) -> str:
    if isinstance(value, list) and value:
        return ALTERNATIVE.join(_answer(each, name) for each in value)
    text = _text(value, name)
    if isinstance(value, DecimalComma) and re.fullmatch(r"-?[\d.]+,\d+", text):
        raise ValueError(
            f"is the comma in {text} a decimal point? Write it with a point, or without"
        )
    if _SPREADSHEET_NUMBER.fullmatch(text):
        return format(Decimal("".join(text.split())), "f")
    # Worked solutions: GSM8K's end in "#### 18" or "A: 18", and MATH's have a box.
    if ending := re.search(r"(?:####|\nA:)(.*)", text[max(0, text.rfind("\n")) :]):
        return _text(ending[1], name)
    if boxed := boxes(text):
        return _text(boxed[-1], name)
    if name == "solution" and len(text) > 200:
        raise ValueError("'solution' has no boxed answer; name the right column with answer_column")
    return text


def _text(value: Any, name: str) -> str:
    if isinstance(value, float | Decimal) and math.isfinite(value):
        # Never in the form 1e-07, in which math-verify would see Euler's number.
        with suppress(InvalidOperation):
            number = Decimal(value.text if isinstance(value, Written) else str(value))
            if abs(number.adjusted()) <= _MAX_EXPONENT:
                return format(number, "f")
        raise ValueError(f"{name!r} is a number with an exponent beyond {_MAX_EXPONENT}")
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name!r} must be text or a number, and not empty")
    return value.strip()
