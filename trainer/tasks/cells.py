"""The cells of a row. Every function raises `ValueError` with the cause."""

import math
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any

from trainer.tasks.rows import Written, column_name

# Numbers are written out in full, so that 1e-999999999 would fill a gigabyte.
_MAX_EXPONENT = 10_000

Cells = dict[str, Any]


class Unusable(Exception):
    """A published row that is sound, but no task for us. It is left out, with a warning."""


class Unearnable(ValueError):
    """A row that lacks what its grader needs. A few are left out, and many refuse their source."""


class NoAnswer(Unearnable):
    """A row in which no column could be found that holds its answer."""


def cell(row: Cells, name: str) -> Any:
    """A cell, or None if absent or blank. Names match in any case, and a dot enters an object."""
    value = row.get(name)
    if value is None:
        value = row.get(_spellings(tuple(row)).get(column_name(name), name))
    if value is None and "." in name:
        outer, _, inner = name.rpartition(".")
        parent = cell(row, outer)
        value = cell(parent, inner) if isinstance(parent, dict) else None
    return None if isinstance(value, str) and not value.strip() else value


def first_cell(cells: Cells, names: tuple[str, ...]) -> Any:
    for name in _among(tuple(cells), names):
        value = cell(cells, name)
        if value is not None:
            return value
    return None


@lru_cache(256)
def _spellings(columns: tuple[str, ...]) -> dict[str, str]:
    """The rows of a file mostly have the same columns, and each is asked for dozens of names."""
    return {column_name(each): each for each in reversed(columns)}


@lru_cache(1024)
def _among(columns: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """The names that such a row could have."""
    present = _spellings(columns)
    return [n for n in names if {column_name(n), column_name(n.partition(".")[0])} & present.keys()]


def column_of(
    cells: Cells, names: tuple[str, ...], key: str, missing: type[Unearnable] = Unearnable
) -> str:
    """The first of these that the row has, even if it is empty: another may mean something else.

    If it has none, this raises `missing`, which asks for the config's `key`.
    """
    for name in _among(tuple(cells), names):
        if cell(cells, name) is not None:
            return name
        outer, _, inner = name.rpartition(".")
        parent = cell(cells, outer) if outer else None
        row = parent if isinstance(parent, dict) else cells
        if column_name(name if row is cells else inner) in _spellings(tuple(row)):
            raise Unearnable(f"{name!r} is empty")
    known = " or ".join(repr(name) for name in names[:4])
    raise missing(f"no {known} among the columns {[*cells]!r:.1000}; name one with {key}")


def prose(value: Any) -> str:
    """A cell's text, as it would stand in a prompt."""
    if isinstance(value, list):
        return "\n".join(map(prose, value))
    return "" if value is None else str(getattr(value, "text", value)).strip()


def text_of(value: Any, name: str) -> str:
    if isinstance(value, float | Decimal) and math.isfinite(value):
        # Never in the form 1e-07, in which math-verify would see Euler's number.
        with suppress(InvalidOperation):
            number = Decimal(value.text if isinstance(value, Written) else str(value))
            if abs(number.adjusted()) <= _MAX_EXPONENT:
                return format(number, "f")
        raise ValueError(f"{name!r} is a number with an exponent beyond {_MAX_EXPONENT}")
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) or not value.strip():
        raise Unearnable(f"{name!r} must be text or a number, and not empty")
    return value.strip()
