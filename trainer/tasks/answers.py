"""From the cell that holds a plain answer, or a worked solution, to a gold."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from node.rewards.answers import ALTERNATIVE, boxed_values
from trainer.tasks.cells import NoAnswer, Unearnable, Unusable, text_of
from trainer.tasks.code_tests import decoded
from trainer.tasks.rows import DecimalComma

ANSWERS = (
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "reward_model.ground_truth",
    "solution",
    "answerkey",
    "correct",
    "correct_answer",
    "target",
)
# 1.9E+01, 1 234 and full-width digits, which math-verify would misread. 2e-1 may hold Euler's e.
_SPREADSHEET_NUMBER = re.compile(
    r"-?(\d+(\.\d+)?(E[+-]?\d\d?|e[+-]\d\d)|\d{1,3}(\s\d{3})+(\.\d+)?|[\uff10-\uff19]+(\.\d+)?)"
)
# What data sets and spreadsheets put where a row has no answer.
_PLACEHOLDER = re.compile(
    r"(?i)proof|not[ _]?found|#?n/a|nan|null|tbd|todo|omitted|see (?:the )?(?:solution|proof)"
    r"|#(?:ref|value|num|div/0)!|#name\?"
)
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# NumPy prints no commas.
_LIST_OF_STRINGS = re.compile(rf"(?s)\[\s*(?:(?:{_STRING})\s*,?\s*)*+\]")


def structure_in(value: Any) -> Any:
    """A list of golds or an object, if it has been saved as text. A list of numbers is one gold."""
    text = value.strip() if isinstance(value, str) else ""
    if _LIST_OF_STRINGS.fullmatch(text):
        return [*map(_unquoted, re.findall(_STRING, text, re.DOTALL))]
    if re.match(r"""(?:\[\s*)?\{\s*["']""", text):
        with suppress(ValueError):
            return decoded(text)
    return value


def _unquoted(string: str) -> str:
    r"""Typed by hand, `\frac` has one backslash, and holds no form feed."""
    is_latex = re.search(r"(?<!\\)(?:\\\\)*\\(?!u[0-9a-fA-F]{4})[^\\'\"/]", string)
    with suppress(SyntaxError, ValueError):
        if not is_latex:
            return str(json.loads(string) if string[0] == '"' else ast.literal_eval(string))
    return string[1:-1]


def plain_answer(value: Any, name: str) -> str:
    if isinstance(value, list) and value:
        return ALTERNATIVE.join(plain_answer(each, name) for each in value)
    if isinstance(value, dict | bool):
        raise Unearnable(f"{name!r} holds {value!r:.60}, which only a reward function could check")
    text = text_of(value, name)
    if _PLACEHOLDER.fullmatch(text):
        raise Unusable(f"{text!r} stands in the place of its answer")
    if isinstance(value, DecimalComma) and re.fullmatch(r"-?[\d.]+,\d+", text):
        raise ValueError(
            f"is the comma in {text} a decimal point? Write it with a point, or without"
        )
    if _SPREADSHEET_NUMBER.fullmatch(text):
        return format(Decimal("".join(text.split())), "f")
    # Worked solutions: GSM8K's end in "#### 18" or "A: 18", and MATH's have a box.
    if ending := re.search(r"(?:####|\nA:)(.*)", text[max(0, text.rfind("\n")) :]):
        return text_of(ending[1], name)
    if boxed := boxed_values(text):
        return text_of(", ".join(boxed), name)
    if name == "solution" and len(text) > 200:
        raise NoAnswer("'solution' has no boxed answer; name the right column with answer_column")
    return text
