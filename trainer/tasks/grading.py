"""Who grades a run: its owner, who then keeps the answers, or its workers."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

from trainer.config import TasksConfig
from trainer.tasks.problem import Problem, ProblemSet


@contextmanager
def who_grades(
    tasks: TasksConfig, sets: Sequence[ProblemSet], scratch: Path
) -> Iterator[tuple[bool, Sequence[ProblemSet]]]:
    """Whether the owner does, and the sets to read in the place of these.

    Unless the config says, workers grade only if every task is one of code, whose cost they should
    share. A source may be a pipe, so what is read in order to learn that waits in `scratch`.
    """
    if tasks.graded_by != "auto" or any(each.rewards for each in tasks.sources):
        yield tasks.graded_by != "worker", sets
        return
    with TemporaryFile(dir=scratch) as spool:

        def spooled(start: int, count: int) -> Iterator[Problem]:
            for _ in range(count):
                spool.seek(start)
                problem = pickle.load(spool)
                start = spool.tell()
                yield problem

        by_owner = False
        whole = []
        for each in sets:
            start = spool.tell()
            count = 0
            rest = iter(each.problems)
            while not by_owner and (problem := next(rest, None)):
                pickle.dump(problem, spool)
                count += 1
                by_owner = problem.grader != "code"
            whole.append(replace(each, problems=chain(spooled(start, count), rest)))
        yield by_owner, whole
