"""Whether a file has its published hash. The files that versions share are not hashed for each."""

import time
from collections.abc import Callable
from pathlib import Path

from node.runtime.files import hash_file

# A LoRA run keeps one base for weeks, and a disk can damage a file without changing its date.
_TRUSTED_SECONDS = 3600.0

_Mark = tuple[str, int, int, int]


class IntegrityCache:
    """The files that have lately been found to have their hashes."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._checked: dict[_Mark, float] = {}

    def holds(self, path: Path, sha256: str) -> bool:
        """False for a file that is missing."""
        since = self._clock() - _TRUSTED_SECONDS
        try:
            key = _mark(path, sha256)
            if self._checked.get(key, since) > since:
                return True
            if hash_file(path) != sha256:
                return False
        except FileNotFoundError:
            return False
        self._note(key)
        return True

    def vouch(self, path: Path, sha256: str) -> None:
        """For a file whose every shard has just been checked."""
        self._note(_mark(path, sha256))

    def forget(self) -> None:
        self._checked = {}

    def _note(self, mark: _Mark) -> None:
        now = self._clock()
        since = now - _TRUSTED_SECONDS
        recent = {each: when for each, when in self._checked.items() if when > since}
        self._checked = recent | {mark: now}


def _mark(path: Path, sha256: str) -> _Mark:
    stat = path.stat()
    return sha256, stat.st_ino, stat.st_size, stat.st_mtime_ns
