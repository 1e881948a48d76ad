"""A full disk. A daemon says so, waits for room and goes on; any other command ends with an error.

What is tried again must leave nothing half written when it fails.
"""

import asyncio
import errno
import logging
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from node.errors import DiskFull

T = TypeVar("T")

_CAUSES = {code: os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)}
# A try that fails may have written gigabytes, so the pause after it goes by how long it took.
_LEAST_PAUSE = 1.0
_MOST_PAUSE = 60.0
_PAUSE_PER_SECOND = 4
_POLL_SECONDS = 0.05
_PROBE_SIZE = 1 << 18

log = logging.getLogger(__name__)


class _Patience:
    """Whether this process waits for room, and who does.

    A signal's handler changes it, so it has no lock.
    """

    def __init__(self) -> None:
        self.lasts = False
        self.has_heard_a_stop = False
        self.waits: dict[object, DiskFull] = {}


_patience = _Patience()
_telling = threading.RLock()


@contextmanager
def waiting_for_room() -> Iterator[None]:
    """Only within this block does anything wait. At its end, the threads that still do give up."""
    _patience.lasts = True
    _patience.has_heard_a_stop = False
    try:
        yield
    finally:
        _patience.lasts = False


def hear_stop() -> None:
    """A stop saves first, and may wait for room to do so. One that comes during a wait ends it."""
    if _patience.waits or _patience.has_heard_a_stop:
        _patience.lasts = False
    _patience.has_heard_a_stop = True


def has_heard_a_stop() -> bool:
    return _patience.has_heard_a_stop


def trouble() -> str | None:
    """What is being waited for, if anything is."""
    full = awaited()
    return f"waiting for room: {full}" if full else None


def awaited() -> DiskFull | None:
    """The full disk that some writer is waiting on, if one is."""
    return next(iter(list(_patience.waits.values())), None)


def full_disk_in(error: BaseException | None, place: object) -> DiskFull | None:
    """A `DiskFull`, if a full disk is this error's cause."""
    while error:
        if isinstance(error, DiskFull):
            return error
        for code, cause in _CAUSES.items():
            # Libraries in C++ and Rust give no type or code, only the system's words in their text.
            is_full = error.errno == code if isinstance(error, OSError) else cause in str(error)
            if is_full:
                return DiskFull(f"the disk of {place} is full ({cause})")
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Raises `DiskFull` in place of whatever a full disk makes the block raise."""
    try:
        yield
    except Exception as error:
        full = full_disk_in(error, place)
        if full and full is not error:
            raise full from error
        raise


def require_room(folder: Path, size: int) -> None:
    """Raises `DiskFull` unless `size` bytes are free.

    A quota does not show here, but only when a write fails.
    """
    free = shutil.disk_usage(folder).free
    if size > free:
        raise DiskFull(
            f"the disk of {folder} is too full: {math.ceil(size / 1e6):,} MB are needed, "
            f"and {free // 10**6:,} are free"
        )


def try_a_write(folder: Path) -> None:
    """Raises `DiskFull` if the disk is full. For a library that has failed and does not say why."""
    with writing_to(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(_PROBE_SIZE))
        file.flush()
        os.fsync(file.fileno())


def pause_after(seconds: float) -> float:
    return min(_MOST_PAUSE, max(_LEAST_PAUSE, _PAUSE_PER_SECOND * seconds))


def block_for_room(write: Callable[[], T], place: object) -> T:
    """Tries `write` until the disk has room for it.

    In the event loop this holds the whole daemon still, as if its machine were asleep.
    """
    with _Wait() as wait:
        while True:
            try:
                with writing_to(place):
                    return write()
            except DiskFull as error:
                for pause in wait.pauses(error):
                    time.sleep(pause)


async def wait_for_room(write: Callable[[], Awaitable[T]], place: object) -> T:
    """As `block_for_room`, but the event loop goes on meanwhile."""
    with _Wait() as wait:
        while True:
            try:
                with writing_to(place):
                    return await write()
            except DiskFull as error:
                for pause in wait.pauses(error):
                    await asyncio.sleep(pause)


class _Wait:
    """One writer's wait for room.

    However many there are, the log tells once of the lack and once of its end.
    """

    def __enter__(self) -> "_Wait":
        self._tried_at = time.monotonic()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with _telling:
            if _patience.waits.pop(self, None) and not _patience.waits and not failure:
                log.info("there is room on the disk again")

    def pauses(self, error: DiskFull) -> Iterator[float]:
        """The pauses to take before the next try. A stop cuts them short, for one last try."""
        if not _patience.lasts:
            raise error
        with _telling:
            is_news = not _patience.waits
            _patience.waits[self] = error
            if is_news:
                log.warning("%s; waiting for room, and then going on", error)
        now = time.monotonic()
        until = now + pause_after(now - self._tried_at)
        while _patience.lasts and time.monotonic() < until:
            yield _POLL_SECONDS
        self._tried_at = time.monotonic()
