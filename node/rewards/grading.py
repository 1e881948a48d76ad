"""The reward functions by name. Each gives 0 or 1, or None if it ran out of time."""

import re
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from node.child import Child, ChildFailed

if TYPE_CHECKING:
    from node.rewards.math import MathChecker

REWARDS = ("majority", "math", "number")
_MATH_SECONDS = 5.0


def grade_number(completion: str, answer: str) -> float:
    """Whether the completion opens with exactly these digits."""
    digits = re.match(r"[0-9]+", completion)
    return float(digits is not None and digits[0] == answer)


def grade_majority(completion: str, answer: str) -> float:
    """Whether this character is commoner in the completion than every other."""
    counts = Counter(completion)
    return float(counts.pop(answer, 0) > max(counts.values(), default=0))


class Grader:
    def __init__(self) -> None:
        self._math: Child[MathChecker] | None = None

    def grade(self, reward: str, completion: str, answer: str) -> float | None:
        functions: dict[str, Callable[[str, str], float | None]] = {
            "majority": grade_majority,
            "math": self._grade_math,
            "number": grade_number,
        }
        return functions[reward](completion, answer)

    def close(self) -> None:
        if self._math:
            self._math.close()

    def _grade_math(self, completion: str, answer: str) -> float | None:
        # SymPy can spend for ever inside one C call, and only a kill ends that.
        self._math = self._math or Child("node.rewards.math:MathChecker", timeout=_MATH_SECONDS)
        try:
            return self._math.remote.grade(completion, answer)
        except ChildFailed:
            return None
