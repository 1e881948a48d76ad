"""The graders by name. Each gives a number, or None if it ran out of time."""

import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from node.errors import UserError
from node.protocol.fields import MiB
from node.protocol.run import is_plugin
from node.rewards.abilities import Abilities
from node.rewards.code import grade_code
from node.rewards.plugins import Plugin, PluginReward
from node.runtime.child import Child, ChildFailed

if TYPE_CHECKING:
    from node.rewards.math import MathChecker

_MATH_SECONDS, _PLUGIN_SECONDS = 5.0, 120.0
_WORKERS = max(1, min(8, (os.cpu_count() or 1) // 2))
_MATH_MEMORY = 96 * MiB

log = logging.getLogger(__name__)


def is_repeatable(grader: str) -> bool:
    """Whether two honest machines must agree. A program or a plug-in may roll dice."""
    return grader != "code" and not is_plugin(grader)


def memory_of_graders(graders: Collection[str]) -> int:
    """Of our own processes that these keep. A plug-in's, or a model's program, may take any."""
    return _WORKERS * _MATH_MEMORY * ("math" in graders)


def grade_number(completion: str, answer: str) -> float:
    """Whether the completion opens with exactly these digits."""
    digits = re.match(r"[0-9]+", completion)
    return float(digits is not None and digits[0] == answer)


def grade_majority(completion: str, answer: str) -> float:
    """Whether this character is commoner in the completion than every other."""
    counts = Counter(completion)
    return float(counts.pop(answer, 0) > max(counts.values(), default=0))


class Graders:
    def __init__(self, abilities: Abilities | None = None) -> None:
        self._abilities = abilities or Abilities()
        self._threads = ThreadPoolExecutor(_WORKERS)
        self._children: dict[object, Child[Any]] = {}

    def grade(
        self, grader: str, texts: Sequence[str], answer: str, tokens: Sequence[Sequence[int]] = ()
    ) -> list[float | None]:
        """The completions of one task. `tokens` are theirs, where they are known."""
        if grader not in self._abilities.graders:
            raise UserError(f"this node does not have the grader {grader!r}")
        if plugin := self._abilities.plugin(grader):
            return self._grade_with(plugin, list(texts), [list(each) for each in tokens], answer)
        functions: dict[str, Callable[[str, str], float | None]] = {
            "code": grade_code,
            "majority": grade_majority,
            "math": self._grade_math,
            "number": grade_number,
        }
        distinct = list(dict.fromkeys(texts))
        each = self._threads.map if grader in ("code", "math") else map
        results = each(functions[grader], distinct, [answer] * len(distinct))
        rewards = dict(zip(distinct, results, strict=True))
        return [rewards[text] for text in texts]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.close()

    def _grade_math(self, completion: str, answer: str) -> float | None:
        # SymPy can spend for ever inside one C call, and only a kill ends that.
        if (thread := threading.get_ident()) not in self._children:
            self._children[thread] = Child(_start_math_checker, timeout=_MATH_SECONDS)
        checker: MathChecker = self._children[thread].remote
        try:
            return checker.grade(completion, answer)
        except ChildFailed:
            return None

    def _grade_with(
        self, plugin: Plugin, texts: list[str], tokens: list[list[int]], answer: str
    ) -> list[float | None]:
        if plugin not in self._children:
            self._children[plugin] = Child(PluginReward, plugin, timeout=_PLUGIN_SECONDS)
        function: PluginReward = self._children[plugin].remote
        try:
            return list(function.grade(texts, tokens or [[] for _ in texts], answer))
        except ChildFailed as error:
            log.warning("the reward %s failed: %s", plugin.name, error)
            return [None] * len(texts)


def _start_math_checker() -> "MathChecker":
    from node.rewards.math import MathChecker  # SymPy is slow to import, and only a child needs it.

    return MathChecker()
