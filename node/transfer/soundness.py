"""Whether a file has its published hash. The files that versions share are not hashed for each."""

import time
from collections.abc import Callable
from pathlib import Path

from node.runtime.files import hash_file

# A LoRA run keeps one base for weeks, and a disk can damage a file without changing its date.
_TRUSTED_SECONDS = 3600.0


class Soundness:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._checked: dict[tuple[str, int, int, int], float] = {}

    def holds(self, path: Path, sha256: str) -> bool:
        """False for a file that is missing."""
        since = self._clock() - _TRUSTED_SECONDS
        try:
            stat = path.stat()
            key = (sha256, stat.st_ino, stat.st_size, stat.st_mtime_ns)
            if self._checked.get(key, since) > since:
                return True
            if hash_file(path) != sha256:
                return False
        except FileNotFoundError:
            return False
        recent = {each: when for each, when in self._checked.items() if when > since}
        self._checked = recent | {key: self._clock()}
        return True

    def forget(self) -> None:
        self._checked = {}
