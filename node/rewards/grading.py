"""The graders that one process has. How busy the machine is has no bearing on what they give."""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from node.errors import UserError
from node.protocol.chat import THINK
from node.protocol.episodes import PYTHON
from node.protocol.fields import MiB
from node.protocol.run import GRADER_VERSION, has_versions, is_plugin
from node.rewards.capabilities import Capabilities
from node.rewards.code import grade_code
from node.rewards.inputs import DecodedGroup
from node.rewards.plugins import Plugin
from node.rewards.pool import FunctionPool
from node.rewards.scores import RewardFailed
from node.rewards.thinking import answer_in
from node.runtime.child import Child, ChildFailed, ChildLost

if TYPE_CHECKING:
    from node.rewards.math.checker import MathChecker

_MATH_SECONDS = 5.0
_WORKERS = max(1, min(8, (os.cpu_count() or 1) // 2))
_MATH_MEMORY = 96 * MiB

T = TypeVar("T")


def is_repeatable(grader: str) -> bool:
    """Whether two honest machines must agree. A program or a plug-in may roll dice."""
    return grader != "code" and not is_plugin(grader)


def memory_of_graders(graders: Collection[str]) -> int:
    """The bytes that our own processes take for these. A plug-in or a program may take any."""
    has_math = any(each.partition("@")[0] in ("math", PYTHON) for each in graders)
    return _WORKERS * _MATH_MEMORY if has_math else 0


def grade_number(completion: str, answer: str) -> float:
    """Whether the completion opens with exactly these digits."""
    digits = re.match(r"[0-9]+", completion)
    return float(digits is not None and digits[0] == answer)


def grade_majority(completion: str, answer: str) -> float:
    """Whether this character is commoner in the completion than every other."""
    counts = Counter(completion)
    return float(counts.pop(answer, 0) > max(counts.values(), default=0))


def as_graded(grader: str, group: DecodedGroup) -> list[str]:
    """The texts that a built-in grader gets.

    A prompt may have opened the box or the block of code that a completion closes. The math and
    code graders pass over thinking in the usual marks by themselves.
    """
    if grader not in ("math", "code"):
        return list(group.texts)
    whole = [group.opening + text for text in group.texts]
    return whole if group.marks == THINK else [answer_in(text, group.marks) for text in whole]


class Graders:
    """The built-in graders, and the processes in which they and reward functions run.

    `version` is the run's, `parallel` is how many completions are graded at once, and `timeout` is
    that of a `FunctionPool`. Each process starts when it is first needed.
    """

    def __init__(
        self,
        capabilities: Capabilities | None = None,
        version: int = GRADER_VERSION,
        parallel: int = _WORKERS,
        timeout: float | None = None,
    ) -> None:
        self.capabilities = capabilities or Capabilities()
        self._version = version
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(parallel)
        # By the thread that asks it.
        self._math_checkers: dict[int, Child[MathChecker]] = {}
        self._pools: dict[tuple[Plugin, ...], FunctionPool] = {}

    def grade(self, grader: str, texts: Sequence[str], answer: str) -> list[float | None]:
        """The rewards that a built-in grader gives the completions of one task.

        None stands for an answer that ran out of time. It is wrong, though a faster machine might
        have got through it. Raises `RewardFailed` where the cause need not be the answer.
        """
        self._require(grader)
        functions: dict[str, Callable[[str, str], float | None]] = {
            "code": grade_code,
            "majority": grade_majority,
            "math": self._grade_math,
            "number": grade_number,
        }
        distinct = list(dict.fromkeys(texts))
        map_over = self._threads.map if grader in ("code", "math") else map
        results = map_over(functions[grader], distinct, [answer] * len(distinct))
        rewards = dict(zip(distinct, results, strict=True))
        return [rewards[text] for text in texts]

    def can_read(self, gold: str) -> bool:
        """Whether the math grader could accept anything but a copy of this."""
        return bool(self._threads.submit(self._ask_math, lambda math: math.can_read(gold)).result())

    def plugin(self, label: str) -> Plugin:
        """The reward function that a run names by this label."""
        self._require(label)
        if plugin := self.capabilities.plugin(label):
            return plugin
        raise UserError(f"{label!r} is no reward function")

    def pool(self, plugins: tuple[Plugin, ...]) -> FunctionPool:
        """The processes that have loaded these reward functions together."""
        if plugins not in self._pools:
            # Two threads may come here at once, and must get the same one.
            self._pools.setdefault(plugins, FunctionPool(plugins, self._timeout))
        return self._pools[plugins]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in list(self._math_checkers.values()):
            child.close()
        for pool in list(self._pools.values()):
            pool.close()

    def _require(self, grader: str) -> None:
        if grader == "code" and not self.capabilities.code:
            raise UserError("the tasks include code; pass --allow-code")
        if grader not in self.capabilities.graders:
            raise UserError(f"this node does not have the grader {grader!r}")
        if has_versions(grader) and self._version != GRADER_VERSION:
            raise RewardFailed(
                f"the run is graded by version {self._version} of the graders, and this release "
                f"has only version {GRADER_VERSION}"
            )

    def _grade_math(self, completion: str, answer: str) -> float | None:
        return self._ask_math(lambda math: math.grade(completion, answer))

    def _ask_math(self, question: Callable[["MathChecker"], T]) -> T | None:
        """None if the question was too much for the checker's CPU time, memory or stack."""
        thread = threading.get_ident()
        if thread not in self._math_checkers:
            self._math_checkers[thread] = Child(_start_math, _MATH_SECONDS)
        child = self._math_checkers[thread]
        has_started = False
        try:
            child.wait_until_ready()
            has_started = True
            return question(child.remote)
        except ChildFailed as error:
            if has_started and not isinstance(error, ChildLost):
                return None
            raise RewardFailed(f"the math grader gave no result: {error}") from error


def _start_math(seconds: float) -> "MathChecker":
    # SymPy is slow to import, and only a child needs it.
    from node.rewards.math.checker import MathChecker

    return MathChecker(seconds)
