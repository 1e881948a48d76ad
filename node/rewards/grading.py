"""The graders by name. Each gives a number, or None if it ran out of time or failed."""

import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from node.errors import UserError
from node.protocol.episodes import PYTHON
from node.protocol.fields import MiB
from node.protocol.run import GRADER_VERSION, OWNER, is_plugin
from node.rewards.abilities import Abilities
from node.rewards.calling import PLUGIN_SECONDS, Call, Functions, RewardFailed, TrainerState
from node.rewards.code import grade_code
from node.rewards.first import code as first_code
from node.rewards.plugins import Plugin
from node.runtime.child import Child, ChildFailed
from node.runtime.terminal.output import printable

if TYPE_CHECKING:
    from node.rewards.math.checker import MathChecker

_MATH_SECONDS = 5.0
_WORKERS = max(1, min(8, (os.cpu_count() or 1) // 2))
_MATH_MEMORY = 96 * MiB

log = logging.getLogger(__name__)


def is_repeatable(grader: str) -> bool:
    """Whether two honest machines must agree. A program or a plug-in may roll dice."""
    return grader != "code" and not is_plugin(grader)


def memory_of_graders(graders: Collection[str]) -> int:
    """Of our own processes that these keep. A plug-in's, or a model's program, may take any."""
    has_math = any(each.partition("@")[0] in ("math", PYTHON) for each in graders)
    return _WORKERS * _MATH_MEMORY * has_math


def grade_number(completion: str, answer: str) -> float:
    """Whether the completion opens with exactly these digits."""
    digits = re.match(r"[0-9]+", completion)
    return float(digits is not None and digits[0] == answer)


def grade_majority(completion: str, answer: str) -> float:
    """Whether this character is commoner in the completion than every other."""
    counts = Counter(completion)
    return float(counts.pop(answer, 0) > max(counts.values(), default=0))


def with_opening(grader: str, opening: str, texts: Sequence[str]) -> list[str]:
    """A prompt may have opened the box or the block of code that a completion closes."""
    return [opening + text if grader in ("math", "code") else text for text in texts]


class Graders:
    """`version` is the run's. `parallel` is how many completions are graded at once."""

    def __init__(
        self,
        abilities: Abilities | None = None,
        version: int = GRADER_VERSION,
        parallel: int = _WORKERS,
    ) -> None:
        self.abilities = abilities or Abilities()
        self._is_first = version == 1
        self._threads = ThreadPoolExecutor(parallel)
        self._children: dict[object, Child[Any]] = {}

    def grade(
        self,
        grader: str,
        texts: Sequence[str],
        answer: str,
        tokens: Sequence[Sequence[int]] = (),
        step: int = 0,
    ) -> list[float | None]:
        """The completions of one task, with their `tokens` and `step` for a plug-in."""
        if grader not in self.abilities.graders:
            raise UserError(f"this node does not have the grader {grader!r}")
        if grader == OWNER:
            return [0.0] * len(texts)
        if plugin := self.abilities.plugin(grader):
            state = None if self._is_first else TrainerState(step)
            return self._grade_with(plugin, Call(answer, texts, tokens, state))
        functions: dict[str, Callable[[str, str], float | None]] = {
            "code": first_code.grade_code if self._is_first else grade_code,
            "majority": grade_majority,
            "math": self._grade_math,
            "number": grade_number,
        }
        distinct = list(dict.fromkeys(texts))
        each = self._threads.map if grader in ("code", "math") else map
        results = each(functions[grader], distinct, [answer] * len(distinct))
        rewards = dict(zip(distinct, results, strict=True))
        return [rewards[text] for text in texts]

    def can_read(self, gold: str) -> bool:
        """Whether the math grader could accept anything but a copy of this."""
        with suppress(ChildFailed):
            return self._threads.submit(lambda: self._math_checker().can_read(gold)).result()
        return False

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in [*self._children.values()]:
            child.close()

    def _math_checker(self) -> "MathChecker":
        # SymPy can spend for ever inside one C call, and only a kill ends that.
        if (thread := threading.get_ident()) not in self._children:
            self._children[thread] = Child(_start_math, self._is_first, timeout=_MATH_SECONDS)
        checker: MathChecker = self._children[thread].remote
        return checker

    def _grade_math(self, completion: str, answer: str) -> float | None:
        try:
            return self._math_checker().grade(completion, answer)
        except ChildFailed:
            return None

    def _grade_with(self, plugin: Plugin, call: Call) -> list[float | None]:
        if plugin not in self._children:
            self._children[plugin] = Child(Functions, (plugin,), timeout=PLUGIN_SECONDS)
        functions: Functions = self._children[plugin].remote
        try:
            return [each or 0.0 for each in functions.call(call).rewards[plugin.name]]
        except (ChildFailed, RewardFailed) as error:
            cause = printable(f"{error}, on the row {call.row:.300}")
            log.warning("the reward %s gave no result: %s", plugin.name, cause)
            return [None] * len(call.texts)


def _start_math(is_first: bool) -> Any:
    # SymPy is slow to import, and only a child needs it.
    from node.rewards.first import math as first
    from node.rewards.math import checker

    return first.MathChecker() if is_first else checker.MathChecker()
