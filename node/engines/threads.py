"""As many of torch's threads as there are free cores, in a process whose threads spin.

A decoder's kernels are so short that waking a thread for each one costs 40% of its speed. But a
thread that spins, while the one that it waits for has lost its core, makes it five times slower.
"""

import os
import time
from functools import cache

import psutil
import torch

_POLL_SECONDS = 0.5
# A core counts as taken once other programs use this share of it.
_TAKEN = 0.4


def leave_busy_cores_alone() -> None:
    """Fits torch's threads to the free cores. Call it often: most calls cost next to nothing."""
    if "GOMP_SPINCOUNT" in os.environ:
        _cores().adjust_threads()


class Cores:
    """A watch on how many of the machine's cores other processes use."""

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._since = time.monotonic()
        self._used = _used_by_others()

    def adjust_threads(self) -> None:
        seconds = time.monotonic() - self._since
        if seconds < _POLL_SECONDS:
            return
        before = self._used
        self._since = time.monotonic()
        self._used = _used_by_others()
        free = int((psutil.cpu_count() or 1) - (self._used - before) / seconds + _TAKEN)
        threads = max(1, min(self._most, free))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)


@cache
def _cores() -> Cores:
    return Cores()


def _used_by_others() -> float:
    """The seconds for which the machine's other processes have computed."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()
