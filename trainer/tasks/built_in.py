"""Small tasks that a laptop can learn in minutes."""

import itertools
import random

from trainer.tasks.problem import Problem, ProblemSet

_NAMES = "Max Kate Tom Anna Sam Mary John Lucy Ben Emma Paul Sara".split()  # noqa: SIM905
_LOOKUP_TASKS = 4096


def lookup(seed: int) -> ProblemSet:
    """Three people with three different ages; give the age of the one who is asked for."""
    rng = random.Random(seed)
    problems: dict[str, Problem] = {}
    while len(problems) < _LOOKUP_TASKS:
        people = list(zip(rng.sample(_NAMES, 3), rng.sample(range(10, 100), 3), strict=True))
        name, age = rng.choice(people)
        facts = ", ".join(f"{who} is {years}" for who, years in people)
        problems[facts] = Problem(
            f"{facts}. How old is {name}?", str(age), "number", "The answer is ", is_terse=True
        )
    return ProblemSet(list(problems.values()), max_tokens=4, digits_only=True)


def tiny() -> ProblemSet:
    """Four digits from 0 to 4 and a marker; give the first digit."""
    problems = [
        Problem("".join(digits) + "=", digits[0], "number", chat=False, is_terse=True)
        for digits in itertools.product("01234", repeat=4)
    ]
    return ProblemSet(problems, max_tokens=1)


def tiny_long() -> ProblemSet:
    """Three digits, a fourth 24 times over, and a marker; write 40 tokens, mostly that digit."""
    problems = [
        Problem("".join(others) + digit * 24 + "=", digit, "majority", chat=False, is_terse=True)
        for *others, digit in itertools.product("01234", repeat=4)
    ]
    return ProblemSet(problems, max_tokens=40, ignore_eos=True)
