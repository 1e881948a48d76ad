"""Files that are either whole or absent."""

import os
import shutil
import tempfile
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    """Replace `path` in one step.

    With `durable=False` the file survives a killed process but perhaps not a power cut, which
    suits whatever is checked against its hash on reading, or is rewritten every second.
    """
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.chmod(scratch, mode)
        os.replace(scratch, path)
    except BaseException:
        Path(scratch).unlink(missing_ok=True)
        raise


def copy_folder(source: Path, target: Path) -> None:
    """Make `target` appear whole and on disk. It must not exist, unless as an empty folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)  # From an attempt that was killed.
    scratch.mkdir()
    try:
        for path in source.iterdir():
            with open(shutil.copyfile(path, scratch / path.name), "rb") as copy:
                os.fsync(copy.fileno())
        scratch.rename(target)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
