"""Who takes how many of an update's samples, so that it ends soonest. Plain values in and out."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

# Friends get jobs only if the update then ends in this share of the time that it would take.
_WORTH_SHARING = 0.95
# A job computes for at least this share of its delay. Every gradient takes as much of the owner's
# line, so a smaller one would cost the others more than it saves.
_LEAST_WORK = 0.25
_HALVINGS = 12


@dataclass(frozen=True)
class Pace:
    """A machine computes `speed` tokens a second. Its `delay` is the seconds that a job adds."""

    speed: float
    delay: float = 0.0

    def seconds_for(self, tokens: float) -> float:
        return self.delay + tokens / self.speed

    def tokens_in(self, seconds: float) -> float:
        return max(0.0, seconds - self.delay) * self.speed


def divide(
    costs: Sequence[float], own: Pace, friends: Mapping[str, Pace], earliest: float, largest: float
) -> dict[str, range]:
    """Each friend's stretch of the samples that have these costs. The owner keeps the rest.

    The update cannot end sooner than in `earliest` seconds. No job costs more than `largest`.
    """
    ends = [0.0, *accumulate(costs)]
    fastest_first = sorted(friends, key=lambda key: -friends[key].speed)

    def ending_in(seconds: float) -> dict[str, range] | None:
        stretches, start = {}, 0
        for key in fastest_first:
            if ends[-1] - ends[start] <= own.tokens_in(seconds):
                break
            pace = friends[key]
            stop = bisect.bisect(ends, ends[start] + min(pace.tokens_in(seconds), largest)) - 1
            if stop > start and (ends[stop] - ends[start]) / pace.speed >= _LEAST_WORK * pace.delay:
                stretches[key] = range(start, stop)
                start = stop
        return stretches if ends[-1] - ends[start] <= own.tokens_in(seconds) else None

    low, high = max(earliest, own.delay), _WORTH_SHARING * own.seconds_for(ends[-1])
    best = ending_in(high) if low < high else None
    if best is None:
        return {}
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if (found := ending_in(middle)) is None:
            low = middle
        else:
            best, high = found, middle
    return best
