"""Signs that the math grader, which a source gets by default, is the wrong one for its rows."""

import ast
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from node.errors import UserError
from node.rewards.answers import ALTERNATIVE
from trainer.tasks.cells import Cells, Unearnable, prose
from trainer.tasks.code_tests import decoded
from trainer.tasks.problem import Problem

REMEDY = 'give a reward function, or set reward = "math" if that grader is right'
# So many rows are looked at together. With fewer than the least, a pattern may be chance.
_SAMPLE = 32
_LEAST = 8
_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?(?!\w)")
# The grader compares up to five words.
_SENTENCE = re.compile(r"(?<![\\\w])(?:[^\W\d_]{2,}[ ,.;:]+){5}[^\W\d_]{2,}")


def doubt_row(gold: str, question: str, cells: Cells) -> None:
    """Raises `Unearnable` if the gold is not a final answer to this question."""
    if _is_program(gold):
        raise Unearnable(f"its answer is a program, and it has no tests; {REMEDY}")
    stated = {*_NUMBER.findall(question)}
    if gold in stated:
        for name, value in _leaves(cells):
            numbers = _numbers_in(value)
            if len(numbers) > 1 and {*numbers} <= stated - {gold}:
                raise Unearnable(
                    f"its gold is a target that the question states, to be made of {name!r}, so "
                    f"repeating it would earn the reward; {REMEDY}"
                )


def _is_program(text: str) -> bool:
    if re.search(r"(?m)^```\w|^#include\b|^(?:def|class) \w+[(:]", text):
        return True
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return "\n" in text and bool(re.search(r"\b(?:print|input)\(", text) and ast.parse(text))
    return False


def _leaves(cells: Cells) -> list[tuple[str, Any]]:
    found = []
    for name, value in cells.items():
        found += _leaves(value) if isinstance(value, dict) else [(name, value)]
    return found


def _numbers_in(value: Any) -> list[str]:
    """The numbers of a list that has nothing else."""
    if isinstance(value, str) and re.fullmatch(r"\[[\d\s,.]{3,200}\]", value):
        with suppress(ValueError):
            value = decoded(value)
    texts = [*map(prose, value)] if isinstance(value, list) else []
    return texts if all(map(_NUMBER.fullmatch, texts)) else []


class Guess:
    """Looks at the first rows of a source together. Its methods raise `UserError`."""

    def __init__(self) -> None:
        self._questions: set[str] = set()
        self._first = ""
        self._sentences = 0
        # By the place of a number in its question, the rows that copying it would earn.
        self._copied = Counter[int]()

    def see(self, problem: Problem) -> None:
        if not (problem.is_guessed and problem.grader == "math") or len(self._questions) == _SAMPLE:
            return
        if problem.question not in self._questions:
            self._questions.add(problem.question)
            self._first = self._first or problem.place
            golds = problem.answer.split(ALTERNATIVE)
            numbers = _NUMBER.findall(problem.question)
            if all(map(_SENTENCE.search, golds)):
                self._sentences += 1
            if len(numbers) > 2:
                places = range(-len(numbers), len(numbers))
                self._copied.update(place for place in places if numbers[place] in golds)
        if len(self._questions) == _SAMPLE:
            self.conclude()

    def conclude(self) -> None:
        count = len(self._questions)
        if 2 * self._sentences > count:
            raise UserError(
                f"{self._first} and on: {self._sentences} of {count} golds are sentences, which "
                f"only an exact copy would earn; {REMEDY}"
            )
        if count >= _LEAST and max(self._copied.values(), default=0) == count:
            raise UserError(
                f"{self._first} and on: each of {count} golds stands at the same place in its "
                f"question, so repeating it would earn the reward; {REMEDY}"
            )
