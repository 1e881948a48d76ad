"""Temporary files and folders that a kill cannot leave behind for long.

Whoever uses one holds a lock on it, which the kernel frees however the process ends. So one with
no lock is left over, and anybody may clear it.
"""

import fcntl
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

# `intellect_node` makes its folders by the same rules.
PREFIX = ".intellect-scratch-"


class ScratchFolder:
    """A temporary folder. It goes at the end of a `with`, or else with the last reference."""

    def __init__(self, within: Path | None = None) -> None:
        clear_leftovers(within)
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=within))
            with suppress(FileNotFoundError):
                descriptor = os.open(self.path, os.O_RDONLY)
                if _hold(descriptor, self.path):
                    break
        self._remove = weakref.finalize(self, _remove_held, self.path, descriptor, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()


def scratch_file(within: Path) -> tuple[int, Path]:
    """A new temporary file, which is open, and locked until it is closed."""
    while True:
        descriptor, name = tempfile.mkstemp(prefix=PREFIX, dir=within)
        if _hold(descriptor, Path(name)):
            return descriptor, Path(name)


def clear_leftovers(folder: Path | None = None, deep: bool = False) -> None:
    """Clears this user's leftovers, in the folder or else in the system's temporary one."""
    with suppress(OSError):
        folder = folder or Path(tempfile.gettempdir())
        find = folder.rglob if deep else folder.glob
        for path in list(find(f"{PREFIX}*")):
            with suppress(OSError):
                _clear(path)


def _clear(path: Path) -> None:
    if path.lstat().st_uid == os.getuid():
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        finally:
            os.close(descriptor)


def _hold(descriptor: int, path: Path) -> bool:
    """Locks it. Returns False, and closes it, if it was cleared in the instant before."""
    with suppress(OSError):  # Where there are no locks, nothing is cleared either.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    is_there = path.exists()
    if not is_there:
        os.close(descriptor)
    return is_there


def _remove_held(path: Path, descriptor: int, maker: int) -> None:
    if os.getpid() == maker:  # And not a fork of it.
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)
