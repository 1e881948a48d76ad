"""A task while it is still text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """With `chat`, the question is a user's turn, and `opening` begins the assistant's."""

    question: str
    answer: str
    opening: str = ""
    chat: bool = True


@dataclass(frozen=True)
class ProblemSet:
    """`max_tokens` is the default. With `digits_only`, any other token ends a completion."""

    problems: list[Problem]
    reward: str
    max_tokens: int
    digits_only: bool = False
    ignore_eos: bool = False
