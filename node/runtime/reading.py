"""Reading files that may be huge or odd, within a limit of size."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from node.errors import UserError
from node.protocol.fields import MiB
from node.runtime.nesting import parse_json

T = TypeVar("T")

log = logging.getLogger(__name__)


def read_limited(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise UserError(f"{path} is over the limit of {limit // MiB} MiB; is it the right file?")
    return data


def read_log(path: Path, limit: int, understand: Callable[[Any], T]) -> Iterator[T]:
    """The lines of a JSONL file that we append to and could do without. It need not exist.

    A line is left where it is and passed over if it is not JSON, has more than `limit` bytes, or
    makes `understand` raise a `ValueError` or msgspec's `ValidationError`.
    """
    if not path.exists():
        return
    skipped = 0
    with path.open("rb") as file:
        while line := file.readline(limit):
            try:
                if not line.endswith(b"\n"):
                    while line and not line.endswith(b"\n"):
                        line = file.readline(limit)
                    skipped += 1
                elif line.strip():
                    yield understand(parse_json(line))
            except (ValueError, msgspec.ValidationError):
                skipped += 1
    if skipped:
        log.warning("passed over %d lines of %s that cannot be read", skipped, path)
