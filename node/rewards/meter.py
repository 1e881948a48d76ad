"""The time that sandboxed code takes by its own doing: its CPU time, and the time that it sleeps.

Time in which it waits for a core or a disk, or is stopped, is the machine's and does not count.
"""

import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from node.rewards.scores import RewardFailed
from node.runtime.watchdog import family_of

_LOOK_SECONDS = 0.1
# A look that comes later than this was itself held up, and says little about the time before it.
_LONGEST_LOOK = 1.0
# How long the code may go without either running or sleeping.
_STALLED_SECONDS = 60.0


class OutOfTime(Exception):
    """The code has used up its time, as it would on an idle machine too."""


class Meter:
    """Counts the time of some processes against a limit of this many seconds."""

    def __init__(self, seconds: float) -> None:
        self.spent = 0.0
        self._seconds = seconds

    def wait(self, processes: Sequence["subprocess.Popen[Any]"]) -> int:
        """Wait for the exit status of the first. The time of them all counts.

        Raises `OutOfTime`, or `RewardFailed` if the machine does not let them run.
        """
        cpu = stalled = 0.0
        looked = time.monotonic()
        while True:
            with suppress(subprocess.TimeoutExpired):
                return processes[0].wait(_LOOK_SECONDS)
            family = [member for each in processes for member in family_of(each.pid)]
            before, cpu = cpu, _cpu_of(family)
            earlier, looked = looked, time.monotonic()
            used = max(0.0, cpu - before)
            if _are_asleep(family):
                used += min(looked - earlier, _LONGEST_LOOK)
            self.spent += used
            stalled = 0.0 if used else stalled + _LOOK_SECONDS
            if self.spent > self._seconds:
                raise OutOfTime
            if stalled >= _STALLED_SECONDS:
                raise RewardFailed(
                    f"this machine gave the sandbox no time for {_STALLED_SECONDS:g} s"
                )


def _cpu_of(family: Sequence[psutil.Process]) -> float:
    seconds = 0.0
    for process in family:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])  # With its children's that have ended.
    return seconds


def _are_asleep(family: Sequence[psutil.Process]) -> bool:
    """Whether all their threads sleep at once. Two that take turns could each be caught asleep."""

    def states() -> list[tuple[str, object]]:
        threads = (psutil.Process(each.id) for process in family for each in process.threads())
        return [(each.status(), each.num_ctx_switches()) for each in threads]

    try:
        first = states()
        asleep = (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
        return all(status in asleep for status, _ in first) and first == states()
    except psutil.Error:
        return False
