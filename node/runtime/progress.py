"""The download or the load that this process is busy with, and the time that it will take."""

import logging
import threading
import time
from collections.abc import Callable

from node.protocol.diagnosis import Progress
from node.runtime.child.family import family

#: Called with what is being done, the bytes that are done, and the bytes in all.
Report = Callable[[str, int, int], None]
# Work that has failed reports no end.
_SILENT_SECONDS = 30.0
# A speed over less time than this is mostly chance.
_LEAST_SECONDS = 0.5
_LOGGED_SIZE = 10_000_000

log = logging.getLogger(__name__)


class Meter:
    """Follows one task after another, by its mean speed. Any thread may use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._last = Progress("")
        self._first_bytes = 0
        self._began = 0.0
        self._heard = 0.0

    def report(self, what: str, done: int, total: int) -> None:
        with self._lock:
            self._heard = self._clock()
            if what != self._last.what or done < self._last.done_bytes:
                self._first_bytes = done
                self._began = self._heard
            self._last = Progress(what, done, total)

    def read(self) -> Progress | None:
        with self._lock:
            last, now = self._last, self._clock()
            if last.done_bytes >= last.total_bytes or now - self._heard > _SILENT_SECONDS:
                return None
            moved, seconds = last.done_bytes - self._first_bytes, now - self._began
        if not moved or seconds < _LEAST_SECONDS:
            return last
        left = (last.total_bytes - last.done_bytes) * seconds / moved
        return Progress(last.what, last.done_bytes, last.total_bytes, round(left))


_own = Meter()
_childrens = Meter()


def current_task() -> Progress | None:
    """A child's comes first, since a daemon's own downloads go on in the background."""
    _childrens.report(*(family.task() or ("", 0, 0)))
    return _childrens.read() or _own.read()


def new_report() -> Report:
    """For this process's own transfers. The log also gets each quarter of a large one."""
    last = ("", 0)

    def report(what: str, done: int, total: int) -> None:
        nonlocal last
        _own.report(what, done, total)
        if total > _LOGGED_SIZE and (what, 4 * done // total) != last:
            last = (what, 4 * done // total)
            log.info("%s: %.0f of %.0f MB", what, done / 1e6, total / 1e6)

    return report
