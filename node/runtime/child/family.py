"""All the children of this process: what they are busy with, and whether one has crashed."""

import math
import threading
import time
from typing import Protocol
from weakref import WeakSet

from node.runtime.watchdog import Task, Vitals

# A child is soon replaced, and its crash is shown for long enough to be read.
_RECENT_SECONDS = 30.0


class _Process(Protocol):
    vitals: Vitals

    @property
    def is_running(self) -> bool:
        """Notes a crash, if this is the first that is seen of it."""


class Family:
    """Any thread may ask it. Each question also finds the children that have died while idle."""

    def __init__(self) -> None:
        self.crashes = 0
        self._processes = WeakSet[_Process]()
        self._lock = threading.Lock()
        self._crash = ""
        self._crashed_at = -math.inf

    def add(self, process: _Process) -> None:
        with self._lock:
            self._processes.add(process)

    def note_crash(self, cause: str) -> None:
        self.crashes += 1
        self._crash = cause
        self._crashed_at = time.monotonic()

    def recent_crash(self) -> str | None:
        """How a child has lately died or hung, if one has."""
        self._running()
        return self._crash if time.monotonic() - self._crashed_at < _RECENT_SECONDS else None

    def task(self) -> tuple[Task, int, int] | None:
        return next(filter(None, (each.vitals.task for each in self._running())), None)

    def _running(self) -> list[_Process]:
        with self._lock:
            processes = list(self._processes)
        return [each for each in processes if each.is_running]


family = Family()
