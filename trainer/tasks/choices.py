"""The choices of a multiple-choice row, and its gold. Every function raises `ValueError`."""

import hashlib
import re
from string import ascii_uppercase
from typing import Any

from node.rewards.answers import ALTERNATIVE
from trainer.tasks.cells import Cells, Unearnable, cell, first_cell, prose, text_of
from trainer.tasks.code_tests import decoded
from trainer.tasks.rows import column_name

_OWN_COLUMN = re.compile(r"(?:option|choice|op|ending)_?([a-j]|\d)")
_WRONG_COLUMN = re.compile(
    r"(?:(?:incorrect|wrong|false)(?:_?(?:answer|choice|option))?|distractor)(?:s|_?\d|_[a-j])"
)


def is_choice_column(name: str) -> bool:
    name = column_name(name)
    return bool(_OWN_COLUMN.fullmatch(name) or _WRONG_COLUMN.fullmatch(name))


def choices_in(cells: Cells, prompt: str, right: Any) -> dict[str, str]:
    """A row's choices, by the source's labels or else by letters. `right` is its answer."""
    value = first_cell(cells, ("choices", "options"))
    # Without a letter for an answer, such columns may be the sides of a triangle.
    if value is None and re.fullmatch(r"\(?[A-J]\)?", str(right).strip()):
        value = [cell(cells, letter) for letter in "ABCDEFGHIJ"]
        while value and value[-1] is None:
            value.pop()
    value = value or _in_own_columns(cells) or _around(right, cells, prompt)
    if isinstance(value, str):
        value = decoded(value) if value.lstrip().startswith(("[", "{")) else None
    if isinstance(value, dict):
        is_paired = isinstance(value.get("text"), list) and isinstance(value.get("label"), list)
        labels = value["label"] if is_paired else list(value)
        value = value["text"] if is_paired else list(value.values())
    else:
        labels = [*ascii_uppercase]
    if not isinstance(value, list) or not value:
        return {}
    if not 2 <= len(value) <= min(len(labels), len(ascii_uppercase)):
        raise Unearnable(f"there must be 2 to {len(ascii_uppercase)} choices, each with a label")
    texts = list(zip(ascii_uppercase, map(prose, value), strict=False))
    if empty := [letter for letter, text in texts if not text]:
        raise Unearnable(f"choice {empty[0]} is empty")
    lettered = [re.fullmatch(rf"(?s)\(?{letter}[).:] *(.+)", text) for letter, text in texts]
    bare = [each[1] for each in lettered if each] if all(lettered) else [t for _, t in texts]
    return dict(zip(map(str, labels), bare, strict=False))


def _in_own_columns(cells: Cells) -> dict[str, Any]:
    """Such as `option_a` and `option_b`, or `choice1` and `choice2`."""
    named = ((_OWN_COLUMN.fullmatch(column_name(name)), name) for name in cells)
    found = {each[1].upper(): cell(cells, name) for each, name in named if each}
    found = {label: value for label, value in sorted(found.items()) if value is not None}
    return found if len(found) > 1 else {}


def _around(right: Any, cells: Cells, prompt: str) -> dict[str, str]:
    """The wrong answers and the right one, in an order that does not give that one away."""
    wrong: list[str] = []
    for name in (name for name in cells if _WRONG_COLUMN.fullmatch(column_name(name))):
        value = cell(cells, name)
        is_list = isinstance(value, str) and name.lower().endswith("s") and value[0] == "["
        value = decoded(value) if is_list else value
        wrong += filter(None, map(prose, value if isinstance(value, list) else [value]))
    if not (wrong and prose(right)) or isinstance(right, list | dict):
        return {}
    texts = {prose(right), *wrong}
    if all(re.search(rf"\b[A-J][.):] *{re.escape(text)}", prompt) for text in texts):
        return {}  # It has them in an order of its own.
    salt = sorted(texts)
    shuffled = sorted(texts, key=lambda text: hashlib.sha256(f"{salt}{text!r}".encode()).digest())
    # Its answer is a choice's text, even where that looks like a letter or a number.
    return {text: text for text in shuffled}


def listed(choices: dict[str, str], prompt: str) -> str:
    """A line for each choice, or nothing if the prompt lists them already."""
    pairs = list(zip(ascii_uppercase, choices.values(), strict=False))
    if all(re.search(rf"\b{letter}\W+{re.escape(text)}", prompt) for letter, text in pairs):
        return ""
    return "\n".join(f"{letter}. {text}" for letter, text in pairs)


def gold_choice(value: Any, choices: dict[str, str], name: str) -> str:
    """The right choice's letter, and its text unless the grader could take another for that."""
    labels = list(choices)
    texts = list(choices.values())
    given = text_of(value, name)
    given = given if given in texts else given.removesuffix(".0")  # As pandas saves an index.
    is_index = given.isascii() and given.isdigit() and len(given) < 3 and int(given) < len(texts)
    label = given if given in labels else given.strip("().")
    if label in labels:
        index = labels.index(label)
    elif given in texts and not (is_index and type(value) is int):
        if is_index and int(given) != texts.index(given):
            raise ValueError(f"is {name} {given} a choice's text or its number? Give its letter")
        index = texts.index(given)
    elif is_index:
        index = int(given)
    else:
        raise Unearnable(f"{name} {given!r:.80} is no choice's letter, text, or number from 0")
    looks = [re.findall(r"[-\d.]+", text) or sorted(text.lower().split()) for text in texts]
    is_distinct = looks.count(looks[index]) == 1 and not re.match(r"\(?[A-Z]\b", texts[index])
    letter = ascii_uppercase[index]
    return ALTERNATIVE.join([letter, texts[index]]) if is_distinct else letter
