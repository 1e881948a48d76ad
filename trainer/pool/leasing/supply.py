"""What each step will still lack, once the groups that are being generated have come. No I/O."""

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.pool.steps import Steps


@dataclass(frozen=True)
class InFlight:
    """So many groups with signal, made for this step, are expected at this time."""

    step: int
    groups: float
    at: float


class SupplyForecast:
    """What each step lacks, as a function of how long the run would wait for late leases.

    `pending` has the groups that await their verdict, by the step that they were made for.
    """

    def __init__(
        self, steps: Steps, pending: Mapping[int, float], in_flight: list[InFlight], now: float
    ) -> None:
        self._steps = steps
        self._now = now
        self._pending = pending
        self._left = {step: steps.seconds_until(step) for step in steps.shortfall(pending)}
        self._first = next(iter(self._left), None)
        # Each with the seconds until it comes, and the first step that it is in time for.
        self._in_flight: list[tuple[InFlight, float, int | None]] = []
        # The same seconds, in order, of those that are too late for the first step.
        self._late: list[float] = []
        # By how many of the late ones are waited for, as patience changes nothing else.
        self._known: dict[int, dict[int, float]] = {}
        # With this much patience or more, nothing lacks.
        self._enough = math.inf
        for each in in_flight:
            self.add(each)

    def add(self, lease: InFlight) -> None:
        if lease.at == math.inf:
            return
        seconds = lease.at - self._now
        in_time = next((step for step, left in self._left.items() if seconds <= left), None)
        self._in_flight.append((lease, seconds, in_time))
        if in_time != self._first:
            bisect.insort(self._late, seconds)
        self._known.clear()

    def lacking(self, patience: float) -> dict[int, float]:
        """By step, counting what comes in time for it or at least within `patience` seconds."""
        if patience >= self._enough:
            return {}
        awaited = bisect.bisect(self._late, patience)
        if awaited not in self._known:
            counted = defaultdict[int, defaultdict[int, float]](lambda: defaultdict(float))
            for each, seconds, in_time in self._in_flight:
                step = self._first if seconds <= patience else in_time
                if step is not None:
                    counted[step][each.step] += each.groups
            self._known[awaited] = self._steps.shortfall(self._pending, counted)
        if not self._known[awaited]:
            self._enough = patience
        return self._known[awaited]
