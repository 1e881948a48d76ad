"""Files and lines that are either whole or absent."""

import errno
import hashlib
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from node.runtime.disk import block_for_room
from node.runtime.scratch import clear_leftovers, scratch_file


def write_atomically(
    path: Path, data: bytes | bytearray, *, mode: int = 0o644, durable: bool = True
) -> None:
    """Replaces a file in one step.

    What is `durable` waits for room on a full disk. For the rest, that is an `OSError`.
    """

    def write() -> None:
        with writing_atomically(path, mode=mode, durable=durable) as file:
            file.write(data)

    if durable:
        block_for_room(write, path)
    else:
        write()


@contextmanager
def writing_atomically(
    path: Path, *, mode: int = 0o644, durable: bool = True
) -> Iterator[BinaryIO]:
    """Replace `path` in one step, if the block ends well.

    With `durable=False` the file survives a killed process but perhaps not a power cut, which
    suits whatever is checked against its hash on reading, or is rewritten every second.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):  # Root could replace /dev/null.
        raise OSError(errno.EINVAL, "it is a device, a pipe or a socket, and not a file", str(path))
    if durable:  # The others are in a home, which is cleared when it is opened.
        clear_leftovers(path.parent)
    descriptor, scratch = scratch_file(path.parent)
    try:
        with os.fdopen(os.dup(descriptor), "wb") as file:
            yield file
        if durable:
            os.fsync(descriptor)
        scratch.chmod(mode)
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)


def append(path: Path, data: bytes) -> None:
    """Appends all of the data, or nothing."""
    with path.open("ab", buffering=0) as file:
        write_whole(file.fileno(), data)


def write_whole(descriptor: int, data: bytes) -> None:
    """Writes at the end of a file. If the disk takes only a part, that is taken back."""
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    except OSError:
        if written := len(data) - len(rest):
            with suppress(OSError):
                os.ftruncate(descriptor, os.lseek(descriptor, -written, os.SEEK_CUR))
        raise


def drop_cut_line(path: Path) -> None:
    """Takes off a last line that a kill cut short, which would spoil the next that is appended."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            end = data.rfind(b"\n") + 1
        os.truncate(path, end)


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def set_aside(path: Path) -> Path:
    """Gives it the first free name of NAME.old-1, NAME.old-2 and so on."""
    names = (path.with_name(f"{path.name}.old-{number}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
