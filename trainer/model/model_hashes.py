"""The SHA-256 of a model's files. Weights are read again only if they may have changed."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from node.errors import UserError
from node.protocol.fields import Digest
from node.runtime.files import hash_file, write_atomically
from node.runtime.stored import read_json

_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".safetensors")
_THREADS, _MOST_KEPT = 8, 2048
# File systems round their times, FAT's to 2 s. So a younger file could change and keep its stamp.
_SETTLED_NANOSECONDS = 3 * 10**9


class _Known(msgspec.Struct):
    """By stamp, the oldest first."""

    hashes: dict[str, Digest] = {}
    version: int = 1


def hash_model(folder: Path, cache: Path | None = None) -> dict[str, Digest]:
    """By name. `cache` is a file in which the hashes of weights are remembered."""
    known = _Known()
    with suppress(UserError):
        known = (cache and read_json(cache, _Known)) or known
    before = dict(known.hashes)

    def digest(path: Path) -> Digest:
        # A write moves the time of the last change, which no program can set back.
        found = path.stat()
        stamp = f"{found.st_dev} {found.st_ino} {found.st_size} {found.st_mtime_ns}"
        stamp += f" {found.st_ctime_ns}"
        if (
            path.suffix != ".safetensors"
            or time.time_ns() - found.st_ctime_ns < _SETTLED_NANOSECONDS
        ):
            return hash_file(path)
        if stamp not in known.hashes:
            known.hashes[stamp] = hash_file(path)
        return known.hashes[stamp]

    paths = [each for each in sorted(folder.iterdir()) if each.suffix in _SUFFIXES]
    paths = [each for each in paths if each.is_file()]
    with ThreadPoolExecutor(_THREADS) as threads:
        hashes = dict(zip((each.name for each in paths), threads.map(digest, paths), strict=True))
    if cache and known.hashes != before:
        with suppress(OSError):
            newest = dict([*known.hashes.items()][-_MOST_KEPT:])
            write_atomically(cache, msgspec.json.encode(_Known(newest)))
    return hashes
