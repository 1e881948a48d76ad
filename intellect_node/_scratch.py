"""A private temporary folder, by the rules of `node.runtime.scratch`, which cannot be imported."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """If this process is killed, its lock goes, and the next command clears the folder."""
    while True:
        with ExitStack() as stack:
            made = TemporaryDirectory(prefix=".intellect-scratch-", dir=parent)
            path = Path(stack.enter_context(made))
            with suppress(OSError):  # It may be cleared in the instant before it has its lock.
                descriptor = os.open(path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if path.exists():
                yield path
                return
