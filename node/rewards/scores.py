"""What a score is. As in TRL, None says that a completion has none, and so does NaN."""

import math
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from statistics import fmean
from typing import Any

from node.errors import UserError
from node.protocol.fields import MAX_SENTENCE
from node.protocol.run import MAX_REWARD


class RewardFailed(UserError):
    """Grading came to no result: users' code failed, or the machine did not get the work done."""


def as_sentence(error: RewardFailed) -> str:
    """The error, fit to go into a record. It may quote users' text."""
    return str(error)[:MAX_SENTENCE].encode(errors="replace").decode()


def as_scores(result: Any, count: int) -> list[float | None]:
    """The scores in what a reward function returned. Raises `TypeError` or `ValueError`."""
    # Going through these would give keys, a table's column names, letters, or any order.
    misleads = isinstance(result, Mapping | AbstractSet | str | bytes) or hasattr(result, "columns")
    if misleads or not isinstance(result, Iterable):
        raise TypeError(
            f"it must return a list with a reward for each completion, not {result!r:.200}"
        )
    scores = [*map(as_score, result)]
    if len(scores) != count:
        raise ValueError(f"it returned {len(scores)} rewards for {count} completions")
    return scores


def as_score(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | bytes | complex) or not hasattr(value, "__float__"):
        raise TypeError(f"a reward must be a number or None, not {value!r:.200}")
    score = float(value)
    if abs(score) > MAX_REWARD:
        raise ValueError(f"a reward must be a number within {MAX_REWARD:g} of 0: {score}")
    return None if math.isnan(score) else score


def for_training(scores: Sequence[float | None]) -> tuple[float, ...]:
    """The rewards to train on. One with no score gets the others' mean, and so no advantage.

    A group in which none has a score has no rewards at all.
    """
    scored = [each for each in scores if each is not None]
    if not scored:
        return ()
    # A mean of equal values can differ from them in its last bit, which would be a signal.
    mean = min(max(fmean(scored), min(scored)), max(scored))
    return tuple(mean if each is None else each for each in scores)
