"""A sample of a run's gold answers, graded against themselves. One that fails cannot be earned."""

import random
from contextlib import closing

from node.errors import UserError
from node.protocol.run import is_plugin
from node.rewards.abilities import Abilities
from node.rewards.grading import Graders
from trainer.tasks.problem import Problem

_SIZE = 32


class GoldSample:
    """Gold programs are left out unless the trainer may run code."""

    def __init__(self, seed: int, abilities: Abilities) -> None:
        self._abilities = abilities
        self._unchecked = 0
        self._rng = random.Random(seed)
        self._sample: list[Problem] = []
        self._seen = 0
        self._of_plugins: dict[str, Problem] = {}

    def offer(self, problem: Problem) -> None:
        if problem.gold is not None and problem.grader == "code" and not self._abilities.code:
            self._unchecked += 1
        elif problem.gold is not None:
            self._seen += 1
            if len(self._sample) < _SIZE:
                self._sample.append(problem)
            elif (place := self._rng.randrange(self._seen)) < _SIZE:
                self._sample[place] = problem
        elif is_plugin(problem.grader):
            self._of_plugins.setdefault(problem.grader, problem)

    def check(self) -> list[str]:
        """Lines for the log. A plug-in has no gold, but must at least give a number."""
        with closing(Graders(self._abilities)) as graders:
            for name, problem in self._of_plugins.items():
                if graders.grade(name, ["1"], problem.answer, [[0]]) == [None]:
                    raise UserError(f"the reward {name} fails on the first task; see above")
            failed = [
                f"the gold answer {each.gold!r:.80} scores 0 on its own task, {each.question!r:.80}"
                for each in self._sample
                if graders.grade(each.grader, [each.gold or ""], each.answer) != [1]
            ]
        lines = []
        if count := len(self._sample):
            lines += [f"{count - len(failed)} of {count} sampled gold answers score 1", *failed]
        if self._unchecked:
            lines.append(f"{self._unchecked} gold programs are not checked without --allow-code")
        return lines
