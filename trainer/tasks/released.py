"""A row as the first release understood it, faults and all.

A run of that release is known by the pages that this gives, so no result here may change. The
public parts are still right, and `schemas` builds on them.
"""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from node.protocol.run import is_plugin
from node.rewards.answers import ALTERNATIVE, boxes
from node.rewards.code import Tests
from trainer.config import SourceConfig
from trainer.tasks import code_tests
from trainer.tasks.cells import cell, column_of, text_of
from trainer.tasks.problem import Problem, Turn, Turns
from trainer.tasks.rows import DecimalComma, column_name

PROMPTS = ("prompt", "question", "problem", "messages")
ANSWERS = (
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "reward_model.ground_truth",
    "solution",
)
# 1.9E+01, 1 234 and full-width digits, which math-verify would misread. 2e-1 may hold Euler's e.
_SPREADSHEET_NUMBER = re.compile(
    r"-?(\d+(\.\d+)?(E[+-]?\d\d?|e[+-]\d\d)|\d{1,3}(\s\d{3})+(\.\d+)?|[\uff10-\uff19]+(\.\d+)?)"
)
TASK_TYPES = {"verifiable_math": "math", "verifiable_code": "code", "prime_rl_code": "code"}


def released_problem(cells: dict[str, Any], source: SourceConfig, grader: str | None) -> Problem:
    prompts = (column_name(source.prompt_column),) if source.prompt_column else PROMPTS
    name = column_of(cells, prompts, "prompt_column")
    history, question = _prompt(prompt := as_messages(cell(cells, name)), name)
    if grader and is_plugin(grader):
        others = {key: value for key, value in cells.items() if column_name(key) != name}
        answer = json.dumps(others | {"prompt": prompt}, default=str)
        return Problem(question, answer, grader, history=history)
    found = None if source.answer_column else _verification(cells, prompt)
    if found is None and grader == "code":
        column = column_of(cells, (source.answer_column or "test_cases",), "answer_column")
        found = code_tests.from_cases(cell(cells, column))
    if isinstance(found, Tests):
        if grader not in (None, "code"):
            raise ValueError(f"this is a code task, and the reward is {grader!r}")
        tests = msgspec.json.encode(found).decode()
        return Problem(question, tests, "code", history=history)
    if found is None:
        names = (source.answer_column,) if source.answer_column else ANSWERS
        found = plain_answer(
            cell(cells, column := column_of(cells, names, "answer_column")), column
        )
    return Problem(question, found, grader or "math", history=history)


def _verification(cells: dict[str, Any], prompt: Any) -> str | Tests | None:
    """What the schemas with more than a plain answer give."""
    if (info := cell(cells, "verification_info")) is not None:
        if not isinstance(info := code_tests.decoded(info), dict):
            raise ValueError("verification_info must hold an object")
        named = cell(cells, "task_type")
        kind = TASK_TYPES.get(str(named)) if named else "code" if "test_cases" in info else "math"
        if kind is None:
            raise ValueError(f"task_type {named!r} is not one of {', '.join(TASK_TYPES)}")
        if kind == "math":
            return plain_answer(info.get("ground_truth"), "ground_truth")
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


def as_messages(value: Any) -> Any:
    """A table can hold a list of messages only as text."""
    looks_so = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)""", value)
    return code_tests.decoded(value) if looks_so else value


def _prompt(value: Any, name: str) -> tuple[Turns, str]:
    if not isinstance(value, list):
        return (), text_of(value, name)
    if not value or not all(isinstance(each, dict) and each.get("role") for each in value):
        raise ValueError(f"{name!r} must be text, or a list of messages with role and content")
    *history, last = (
        (str(each["role"]), text_of(each.get("content"), "content")) for each in value
    )
    if last[0] != "user":
        raise ValueError(f"the last message of {name!r} is the {last[0]}'s, and must be the user's")
    return tuple(Turn(*each) for each in history), last[1]


def plain_answer(value: Any, name: str, boxed_in: Callable[[str], list[str]] = boxes) -> str:
    if isinstance(value, list) and value:
        return ALTERNATIVE.join(plain_answer(each, name, boxed_in) for each in value)
    text = text_of(value, name)
    if isinstance(value, DecimalComma) and re.fullmatch(r"-?[\d.]+,\d+", text):
        raise ValueError(
            f"is the comma in {text} a decimal point? Write it with a point, or without"
        )
    if _SPREADSHEET_NUMBER.fullmatch(text):
        return format(Decimal("".join(text.split())), "f")
    # Worked solutions: GSM8K's end in "#### 18" or "A: 18", and MATH's have a box.
    if ending := re.search(r"(?:####|\nA:)(.*)", text[max(0, text.rfind("\n")) :]):
        return text_of(ending[1], name)
    if boxed := boxed_in(text):
        return text_of(boxed[-1], name)
    if name == "solution" and len(text) > 200:
        raise ValueError("'solution' has no boxed answer; name the right column with answer_column")
    return text
