"""What a volunteer allows the whole node: its cores, its priority, its memory and its hours."""

import asyncio
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil

from node.errors import UserError
from node.runtime.watchdog import family_of

#: While this file is in a home, its node does no work.
PAUSE_FILE = "paused"
_NICE = 10
_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")
_POLL_SECONDS = 0.5
_TIME = r"\s*([01]?[0-9]|2[0-4])(?:[:.]([0-5][0-9]))?\s*"
_SPAN = re.compile(f"{_TIME}[-\u2013]{_TIME}")
_DAY = 24 * 60

log = logging.getLogger(__name__)


def confine(threads: int | None, is_low: bool) -> None:
    """Limits this process and all that it starts. Only Linux can hold them to certain cores."""
    own = psutil.Process()
    # On Linux each thread has its own priority and cores.
    tasks = [thread.id for thread in own.threads()] if psutil.LINUX else [own.pid]
    if is_low:
        for task in tasks:
            _lower_priority(task)
    if threads:
        os.environ.update({f"{name}_NUM_THREADS": str(threads) for name in _THREAD_VARIABLES})
    if threads and psutil.LINUX:
        cores = sorted(os.sched_getaffinity(0))
        first = own.pid % len(cores)  # So that two nodes seldom take the same ones.
        for task in tasks:
            os.sched_setaffinity(task, (cores[first:] + cores[:first])[:threads])


def _lower_priority(task: int) -> None:
    os.setpriority(os.PRIO_PROCESS, task, max(_NICE, os.getpriority(os.PRIO_PROCESS, task)))
    if psutil.LINUX:
        with suppress(psutil.Error, OSError):  # Some containers forbid it.
            psutil.Process(task).ionice(psutil.IOPRIO_CLASS_BE, 7)


async def guard_memory(limit: int) -> None:
    """Ends the largest child while the node's processes hold more than `limit` bytes.

    The engine plans within the limit by itself. This is for all that cannot be planned, such as a
    plug-in. Pages that the system can read again from a file do not count.
    """
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        held = await asyncio.to_thread(_memory_by_process)
        total = sum(held.values())
        if total > limit:
            held.pop(psutil.Process(), None)
            if not held:
                raise UserError(
                    f"--max-ram is too small: the node alone takes {total / 1e9:.2f} GB"
                )
            log.warning("ending a process: the node holds %.2f GB, past --max-ram", total / 1e9)
            with suppress(psutil.Error):
                max(held, key=held.__getitem__).kill()


def _memory_by_process() -> dict[psutil.Process, int]:
    held = {}
    for process in family_of(os.getpid()):
        with suppress(psutil.Error):
            memory = process.memory_info()
            if memory.rss:
                held[process] = memory.rss - getattr(memory, "shared", 0)
    return held


@dataclass(frozen=True)
class Hours:
    """Spans of the local day, each as its first minute and its length. None is the whole day."""

    text: str = ""
    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Hours":
        spans = []
        for part in text.split(","):
            found = _SPAN.fullmatch(part)
            if not found:
                raise UserError(f"bad --hours {text!r}; expected spans like 22:00-07:00,12-14")
            first, end = (60 * int(found[n]) + int(found[n + 1] or 0) for n in (1, 3))
            if first == end:
                raise UserError(f"bad --hours {text!r}; for the whole day, give 0-24")
            spans.append((first, (end - first) % _DAY or _DAY))
        return cls(text, tuple(spans))

    def include(self, now: datetime) -> bool:
        minute = 60 * now.hour + now.minute
        return not self.spans or any((minute - first) % _DAY < n for first, n in self.spans)


def why_resting(home: Path, hours: Hours) -> str | None:
    if (home / PAUSE_FILE).exists():
        return "paused by its user"
    return None if hours.include(datetime.now()) else f"waiting for its hours, {hours.text}"
