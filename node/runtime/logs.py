"""The log on standard error, and its last lines, which a run's owner may ask for."""

import logging
import sys
import time
import traceback
from collections import deque
from contextlib import suppress

from node.protocol.pool import MAX_LOG_LINES
from node.runtime.output import print_whole, printable

RECENT_LOG = deque[str](maxlen=MAX_LOG_LINES)
_warned: set[str] = set()


class _Log(logging.Handler):
    """The log's handler.

    The last lines that a full disk did not take come out with the next that it does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._unwritten = deque[str](maxlen=MAX_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        RECENT_LOG.append(f"{time.strftime('%H:%M:%S')} {printable(record.getMessage())}")
        self._unwritten.append(RECENT_LOG[-1])
        if record.exc_info:
            self._unwritten.append("".join(traceback.format_exception(*record.exc_info)).rstrip())
        with suppress(OSError):
            while self._unwritten:
                # `sys.stderr` is looked up each time, since the live line stands in for it.
                print_whole(self._unwritten[0], sys.stderr)
                self._unwritten.popleft()


def warn_once(text: str, place: str = "") -> None:
    """Warns of what may hold for every row of a file. `place` says where it was first seen."""
    if text not in _warned:
        _warned.add(text)
        logging.getLogger(__name__).warning("%s", printable(f"{place}: {text}" if place else text))


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_Log()])
    for package in ("node", "trainer", "bootstrap", "sim"):
        logging.getLogger(package).setLevel(logging.INFO)
