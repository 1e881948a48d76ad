"""Whether tasks can be earned, and not by just anything."""

import random
import re
from collections.abc import Iterator
from contextlib import closing

import msgspec

from node.protocol.run import is_plugin
from node.rewards.abilities import Abilities
from node.rewards.answers import ALTERNATIVE
from node.rewards.code import Tests
from node.rewards.grading import Graders
from trainer.tasks.problem import Problem

_SIZE = 32


def faults_of(problem: Problem, graders: Graders) -> Iterator[str]:
    """For a task with a built-in grader."""

    def earns(text: str) -> bool:
        return graders.grade(problem.grader, [text], problem.answer) == [1]

    gold = problem.answer.partition(ALTERNATIVE)[0]
    if problem.grader == "math" and not graders.can_read(problem.answer):
        yield f"nothing but an exact copy earns the gold {gold!r:.80}, which the grader cannot read"
    elif problem.grader != "code" and not earns(_as_written(gold, problem.grader)):
        yield f"nothing earns the gold {gold!r:.80}"
    elif problem.gold is not None and not earns(problem.gold):
        yield "its own solution does not earn it"
    for text in ("", _wrong(problem)):
        if earns(text):
            yield f"anything may earn it, since {text!r:.80} does"
            return


def _as_written(gold: str, grader: str) -> str:
    return rf"So the final answer is $\boxed{{{gold}}}$." if grader == "math" else gold


def _wrong(problem: Problem) -> str:
    if problem.grader == "code":
        tests = msgspec.json.decode(problem.answer, type=Tests)
        names = tests.solution_names
        return "".join(f"def {n}(*_, **__): return 'wrong'\n" for n in names) or "print('wrong')"
    gold = problem.answer.partition(ALTERNATIVE)[0]
    changed = re.sub(r"\d", lambda digit: "78"[digit[0] == "7"], gold, count=1)
    is_other = changed not in problem.answer.split(ALTERNATIVE)
    return _as_written(changed if is_other else "987654321", problem.grader)


class GoldSample:
    """Code tasks are left out unless the trainer may run code."""

    def __init__(self, seed: int, abilities: Abilities) -> None:
        self._abilities = abilities
        self._unchecked = 0
        self._rng = random.Random(seed)
        self._sample: list[Problem] = []
        self._seen = 0

    def offer(self, problem: Problem) -> None:
        if problem.grader == "code" and not self._abilities.code:
            self._unchecked += 1
        elif problem.grader and not (problem.is_terse or is_plugin(problem.grader)):
            self._seen += 1
            if len(self._sample) < _SIZE:
                self._sample.append(problem)
            elif (place := self._rng.randrange(self._seen)) < _SIZE:
                self._sample[place] = problem

    def check(self) -> list[str]:
        """Lines for the log."""
        with closing(Graders(self._abilities)) as graders:
            found = [(each.place, [*faults_of(each, graders)]) for each in self._sample]
        lines = [f"{place}: {'; '.join(faults)}" for place, faults in found if faults]
        if count := len(self._sample):
            lines.insert(
                0, f"{count - len(lines)} of {count} sampled tasks pass the check of golds"
            )
        if self._unchecked:
            lines.append(f"{self._unchecked} code tasks are not checked without --allow-code")
        return lines
