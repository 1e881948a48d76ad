"""Reading what a user or a stranger wrote, within limits of size and depth."""

import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from node.errors import UserError
from node.protocol.fields import MiB

#: Real documents have about five levels. Code that walks one by recursion fails at a few hundred.
MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_CONTAINERS = (dict, list, tuple)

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


def shallow(value: T) -> T:
    """The value itself, or `ValueError` if it is nested too deeply."""
    level: list[Any] = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, _CONTAINERS)]
        if not level:
            return value
    raise ValueError(TOO_DEEP)


def parse_json(text: str | bytes) -> Any:
    """Whatever is wrong with the text, the error is a `ValueError`."""
    try:
        return shallow(json.loads(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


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
