"""Files that are either whole or absent."""

import hashlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def write_atomically(
    path: Path, data: bytes | bytearray, *, mode: int = 0o644, durable: bool = True
) -> None:
    with writing_atomically(path, mode=mode, durable=durable) as file:
        file.write(data)


@contextmanager
def writing_atomically(
    path: Path, *, mode: int = 0o644, durable: bool = True
) -> Iterator[BinaryIO]:
    """Replace `path` in one step, if the block ends well.

    With `durable=False` the file survives a killed process but perhaps not a power cut, which
    suits whatever is checked against its hash on reading, or is rewritten every second.
    """
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.chmod(scratch, mode)
        os.replace(scratch, path)
    except BaseException:
        Path(scratch).unlink(missing_ok=True)
        raise


def drop_cut_line(path: Path) -> None:
    """Before appending to a file of lines: the one that a kill cut short would spoil the next."""
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            end = data.rfind(b"\n") + 1
        os.truncate(path, end)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def export_folder(source: Path, target: Path) -> None:
    """Make `target` a copy of `source`, whole and on disk, in place of whatever was there.

    Weights are hard links where the file system allows, so that a second copy takes no room.
    """
    scratch, old = (target.with_name(f".{target.name}.{end}") for end in ("partial", "old"))
    for folder in (scratch, old):
        shutil.rmtree(folder, ignore_errors=True)  # From an attempt that was killed.
    scratch.mkdir(parents=True)
    try:
        for path in source.iterdir():
            copy = scratch / path.name
            if path.suffix == ".safetensors":
                with suppress(OSError):
                    os.link(path, copy)
            if not copy.exists():
                shutil.copyfile(path, copy)
            with copy.open("rb") as file:
                os.fsync(file.fileno())
        if target.exists():
            target.rename(old)
        scratch.rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
