"""The graders by name. How busy the machine is has no bearing on what they give."""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from node.errors import UserError
from node.protocol.chat import THINK, Thinking
from node.protocol.episodes import PYTHON
from node.protocol.fields import MiB
from node.protocol.run import GRADER_VERSION, OWNER, is_plugin
from node.rewards.calling import PLUGIN_SECONDS, Functions, RewardCall, TrainerState
from node.rewards.capabilities import Capabilities
from node.rewards.code import grade_code
from node.rewards.plugins import Plugin
from node.rewards.scores import RewardFailed, for_training
from node.rewards.thinking import answer_in
from node.runtime.child import Child, ChildFailed, ChildLost

if TYPE_CHECKING:
    from node.rewards.math.checker import MathChecker

_SAME_IN_EVERY_VERSION = ("majority", "number")
_MATH_SECONDS = 5.0
_WORKERS = max(1, min(8, (os.cpu_count() or 1) // 2))
_MATH_MEMORY = 96 * MiB

T = TypeVar("T")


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


def as_graded(grader: str, texts: Sequence[str], opening: str, marks: Thinking) -> list[str]:
    """A prompt may have opened the box or the block of code that a completion closes.

    The math and code graders pass over thinking in the usual marks by themselves.
    """
    if grader not in ("math", "code"):
        return [*texts]
    whole = [opening + text for text in texts]
    return whole if marks == THINK else [answer_in(text, marks) for text in whole]


class Graders:
    """`version` is the run's. `parallel` is how many completions are graded at once."""

    def __init__(
        self,
        capabilities: Capabilities | None = None,
        version: int = GRADER_VERSION,
        parallel: int = _WORKERS,
    ) -> None:
        self.capabilities = capabilities or Capabilities()
        self._version = version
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
        """The completions of one task, with their `tokens` and `step` for a plug-in.

        None stands for an answer that ran out of time. It is wrong, though a faster machine might
        have got through it. A plug-in's rewards are as `for_training` makes them, so there may be
        none. Raises `RewardFailed` where the cause of a failure need not be the answer.
        """
        if grader not in self.capabilities.graders:
            raise UserError(f"this node does not have the grader {grader!r}")
        if grader == OWNER:
            return [0.0] * len(texts)
        if self._version != GRADER_VERSION and grader not in _SAME_IN_EVERY_VERSION:
            raise RewardFailed(
                f"the run is graded by version {self._version} of the graders, and this release "
                f"has only version {GRADER_VERSION}"
            )
        if plugin := self.capabilities.plugin(grader):
            return [
                *self._grade_with(plugin, RewardCall(answer, texts, tokens, TrainerState(step)))
            ]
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

    def can_read(self, gold: str) -> bool:
        """Whether the math grader could accept anything but a copy of this."""
        return bool(self._threads.submit(self._ask_math, lambda math: math.can_read(gold)).result())

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in [*self._children.values()]:
            child.close()

    def _grade_math(self, completion: str, answer: str) -> float | None:
        return self._ask_math(lambda math: math.grade(completion, answer))

    def _ask_math(self, question: Callable[["MathChecker"], T]) -> T | None:
        """None if the question was too much for the checker's CPU time, memory or stack."""
        thread = threading.get_ident()
        if thread not in self._children:
            self._children[thread] = Child(_start_math, _MATH_SECONDS)
        child, has_started = self._children[thread], False
        try:
            child.wait_until_ready()
            has_started = True
            return question(child.remote)
        except ChildFailed as error:
            if has_started and not isinstance(error, ChildLost):
                return None
            raise RewardFailed(f"the math grader gave no result: {error}") from error

    def _grade_with(self, plugin: Plugin, call: RewardCall) -> tuple[float, ...]:
        if plugin not in self._children:
            self._children[plugin] = Child(Functions, (plugin,), timeout=PLUGIN_SECONDS)
        functions: Functions = self._children[plugin].remote
        try:
            return for_training(functions.call(call).rewards[plugin.name])
        except (ChildFailed, RewardFailed) as error:
            cause = f"{error}, on the row {call.row:.300}"
            raise RewardFailed(f"the reward {plugin.name} gave no result: {cause}") from error


def _start_math(seconds: float) -> "MathChecker":
    # SymPy is slow to import, and only a child needs it.
    from node.rewards.math.checker import MathChecker

    return MathChecker(seconds)
