"""Whether tasks can be earned, and not by just anything."""

import random
import re
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import msgspec

from node.errors import UserError
from node.protocol.run import is_plugin
from node.rewards.answers import ALTERNATIVE
from node.rewards.capabilities import Capabilities
from node.rewards.code import Tests
from node.rewards.grading import Graders
from trainer.tasks.problem import Problem

_SIZE = 32


class GoldFault(NamedTuple):
    """What is wrong with a task, and whether that speaks against the choice of its grader."""

    text: str
    blames_grader: bool = True


def faults_of(problem: Problem, graders: Graders) -> Iterator[GoldFault]:
    """The faults of a task that has a built-in grader."""
    gold = problem.answer.partition(ALTERNATIVE)[0]
    written = _as_written(gold, problem.grader)
    if problem.grader == "math" and not graders.can_read(problem.answer):
        yield GoldFault(
            f"nothing but an exact copy earns the gold {gold!r:.80}, which the grader cannot read"
        )
    elif problem.grader != "code" and not _earns(written, problem, graders):
        yield GoldFault(f"nothing earns the gold {gold!r:.80}")
    elif problem.gold is not None and not _earns(problem.gold, problem, graders):
        # It may only be worded in a way of its own.
        yield GoldFault("its own solution does not earn it", blames_grader=False)
    for text in ("", _wrong(problem)):
        if _earns(text, problem, graders):
            yield GoldFault(f"anything may earn it, since {text!r:.80} does")
            return


def _earns(text: str, problem: Problem, graders: Graders) -> bool:
    return graders.grade(problem.grader, [text], problem.answer) == [1]


def _as_written(gold: str, grader: str) -> str:
    return rf"So the final answer is $\boxed{{{gold}}}$." if grader == "math" else gold


def _wrong(problem: Problem) -> str:
    if problem.grader == "code":
        tests = msgspec.json.decode(problem.answer, type=Tests)
        names = tests.solution_names
        return "".join(f"def {n}(*_, **__): return 'wrong'\n" for n in names) or "print('wrong')"
    gold = problem.answer.partition(ALTERNATIVE)[0]
    changed = re.sub(r"\d", lambda digit: "8" if digit[0] == "7" else "7", gold, count=1)
    is_other = changed not in problem.answer.split(ALTERNATIVE)
    return _as_written(changed if is_other else "987654321", problem.grader)


def _listed(faults: list[GoldFault]) -> str:
    return "; ".join(each.text for each in faults)


class GoldSample:
    """A random sample of a run's tasks, to be checked. It has code tasks only if they may run."""

    def __init__(self, seed: int, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._unchecked = 0
        self._rng = random.Random(seed)
        self._sample: list[Problem] = []
        self._seen = 0

    def offer(self, problem: Problem) -> None:
        if problem.grader == "code" and not self._capabilities.code:
            self._unchecked += 1
        elif problem.grader and not (problem.is_terse or is_plugin(problem.grader)):
            self._seen += 1
            if len(self._sample) < _SIZE:
                self._sample.append(problem)
            else:
                place = self._rng.randrange(self._seen)
                if place < _SIZE:
                    self._sample[place] = problem

    def check(self) -> list[str]:
        """Lines for the log. Raises `UserError` if a guessed grader fails on most of its tasks."""
        with closing(Graders(self._capabilities)) as graders:
            found = [(each, [*faults_of(each, graders)]) for each in self._sample]
        guessed = [(each, faults) for each, faults in found if each.is_guessed]
        failed = [
            (each, faults)
            for each, faults in guessed
            if any(fault.blames_grader for fault in faults)
        ]
        if 2 * len(failed) > len(guessed):
            first, faults = failed[0]
            raise UserError(
                f"the {first.grader} grader fails on {len(failed)} of {len(guessed)} tasks tried, "
                f"as on {first.place}: {_listed(faults)}; give a reward function, or set "
                f'reward = "{first.grader}" if that grader is right'
            )
        lines = [f"{each.place}: {_listed(faults)}" for each, faults in found if faults]
        if count := len(self._sample):
            lines.insert(
                0, f"{count - len(lines)} of {count} sampled tasks pass the check of golds"
            )
        if self._unchecked:
            lines.append(f"{self._unchecked} code tasks are not checked without --allow-code")
        return lines
