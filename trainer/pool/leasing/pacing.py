"""How many slots one worker should get, and in which step. Plain values in, a decision out.

A worker gets a part of a step in proportion to its measured speed, so that fast and slow machines
finish theirs together. A step counts on a lease only while no waiting worker could do the same much
sooner. A lease that comes late is not wasted for that, as its groups move on to a later step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainer.pool.leasing.leases import IssuedLease

#: However few groups have had signal lately, slots are opened as if this share would.
LEAST_SIGNAL = 0.05
# A worker does what another was given only if it is this many times quicker about it.
_QUICKER = 2.0
# A worker gets the next lease when this part of the first is left. Before that, it gets only the
# rest of its share in the same step: more would delay the first, and be better placed later.
_LEAD = 0.5


@dataclass(frozen=True)
class WorkerView:
    """A worker that asks for slots."""

    #: In tokens a second.
    speed: float
    #: The most groups that it takes in one lease.
    at_once: int
    #: Those that it has not yet filled, and the seconds that it still needs for them.
    leases: Sequence[IssuedLease]
    busy_seconds: float


@dataclass(frozen=True)
class RunView:
    """The run, at the moment in which the waiting workers are served."""

    batch_size: int
    #: The usual tokens in a group, and the share of groups that a batch can use.
    group_tokens: float
    signal_share: float
    #: Of all the workers together, and of the fastest.
    total_speed: float
    top_speed: float
    #: The seconds that a step takes.
    pace: float
    #: By step, the groups with signal that lack if the run waits so many seconds for late ones.
    lacking: Callable[[float], dict[int, float]]
    #: The seconds until the learner wants a step's batch, and until that step's groups are stale.
    due_in: Callable[[int], float]
    stale_in: Callable[[int], float]

    def groups_for(self, with_signal: float) -> int:
        """How many groups must be generated for so many to have signal."""
        return math.ceil(with_signal / max(self.signal_share, LEAST_SIGNAL))


@dataclass(frozen=True)
class Offer:
    """So many slots of a step. There are none if the worker is busy enough, or too slow."""

    step: int
    count: int


def plan_lease(worker: WorkerView, run: RunView) -> Offer | None:
    """What to lease to a worker. None if the others will deliver all that lacks about as soon."""
    group_seconds = run.group_tokens / worker.speed
    share = math.ceil(run.groups_for(run.batch_size) * worker.speed / run.total_speed)
    most_lacking = run.groups_for(max(run.lacking(0.0).values(), default=0))
    count = min(share, worker.at_once, most_lacking)

    lacking = run.lacking(_QUICKER * (worker.busy_seconds + count * group_seconds))
    if not lacking:
        return None
    # The first step that it would not hold up, or else the one whose groups last longest.
    in_time = (
        step for step in lacking if not _would_delay(worker, run, step, count, lacking[step])
    )
    step = next(in_time, max(lacking))

    for lease in worker.leases:
        if worker.busy_seconds > _LEAD * len(lease.slots) * group_seconds:
            rest_of_share = max(0, share - len(lease.slots)) if lease.step == step else 0
            count = min(count, rest_of_share)
    count = min(count, run.groups_for(lacking[step]))
    if run.top_speed > _QUICKER * worker.speed:
        seconds_left = max(run.stale_in(step), run.pace) - worker.busy_seconds
        count = min(count, int(max(0.0, seconds_left) / group_seconds))
    return Offer(step, count)


def _would_delay(worker: WorkerView, run: RunView, step: int, count: int, lacking: float) -> bool:
    """Whether a step would wait for this worker's part, which the others would do much sooner."""
    groups = run.groups_for(lacking)
    others_seconds = run.group_tokens * max(groups / run.total_speed, 1 / run.top_speed)
    own_groups = max(1, min(count, groups * worker.speed / run.total_speed))
    own_seconds = worker.busy_seconds + own_groups * run.group_tokens / worker.speed
    return own_seconds > max(run.due_in(step), _QUICKER * others_seconds)
