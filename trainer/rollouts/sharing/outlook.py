"""What each step will still lack, once the groups that are being generated have come. No I/O."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.rollouts.steps import Steps


@dataclass(frozen=True)
class Coming:
    """So many groups with signal, made for this step, are expected at this time."""

    step: int
    groups: float
    at: float


class Outlook:
    """`pending` has the groups that await their verdict, by the step that they were made for."""

    def __init__(
        self, steps: Steps, pending: Mapping[int, float], coming: list[Coming], now: float
    ) -> None:
        self._steps = steps
        self._coming = coming
        self._now = now
        self._pending = pending
        self._left = {step: steps.seconds_until(step) for step in steps.shortfall(self._pending)}
        self._known: dict[float, dict[int, float]] = {}
        # With this much patience or more, nothing lacks.
        self._enough = math.inf

    def add(self, coming: Coming) -> None:
        if coming.at < math.inf:
            self._coming.append(coming)
            self._known.clear()

    def lacking(self, patience: float) -> dict[int, float]:
        """It counts what comes in time for a step, or at least within `patience` seconds."""
        if patience >= self._enough:
            return {}
        if patience not in self._known:
            counted = defaultdict[int, defaultdict[int, float]](lambda: defaultdict(float))
            for each in self._coming:
                seconds = each.at - self._now
                in_time = (
                    step for step, left in self._left.items() if seconds <= max(left, patience)
                )
                if (step := next(in_time, None)) is not None:
                    counted[step][each.step] += each.groups
            self._known[patience] = self._steps.shortfall(self._pending, counted)
            if not self._known[patience]:
                self._enough = patience
        return self._known[patience]
