"""A task while it is still text."""

from collections.abc import Iterable
from dataclasses import dataclass

#: A chat's earlier turns, each a role and its content.
Turns = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Problem:
    """With `chat`, the question is the user's after `history`, and `opening` begins the reply."""

    question: str
    answer: str
    grader: str
    opening: str = ""
    chat: bool = True
    history: Turns = ()
    #: A completion that should score 1, where the source has one.
    gold: str | None = None


@dataclass(frozen=True)
class ProblemSet:
    """`problems` may be a stream. `max_tokens` is the default.

    With `digits_only`, any other token ends a completion.
    """

    problems: Iterable[Problem]
    max_tokens: int = 1024
    digits_only: bool = False
    ignore_eos: bool = False
