"""The cells of a row. Every function raises `ValueError` with the cause."""

import math
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from trainer.tasks.rows import Written, column_name

# Numbers are written out in full, so that 1e-999999999 would fill a gigabyte.
_MAX_EXPONENT = 10_000

Cells = dict[str, Any]


class Unusable(Exception):
    """A published row that is sound, but no task for us. It is left out, with a warning."""


def cell(row: Cells, name: str) -> Any:
    """Names match in any case, and a dot reaches into an object. None if absent or blank."""
    if (value := row.get(name)) is None:
        wanted = column_name(name)
        values = [each for key, each in row.items() if column_name(key) == wanted]
        value = values[0] if values else None
    if value is None and "." in name:
        outer, _, inner = name.rpartition(".")
        value = cell(parent, inner) if isinstance(parent := cell(row, outer), dict) else None
    return None if isinstance(value, str) and not value.strip() else value


def first_cell(cells: Cells, names: tuple[str, ...]) -> Any:
    return next((value for name in names if (value := cell(cells, name)) is not None), None)


def column_of(cells: Cells, names: tuple[str, ...], key: str) -> str:
    """The first that the row has, even if it is empty: another column may mean something else."""
    present = {column_name(each) for each in cells}
    for name in names:
        if cell(cells, name) is not None:
            return name
        if column_name(name) in present:
            raise ValueError(f"{name!r} is empty")
    known = " or ".join(repr(name) for name in names[:4])
    raise ValueError(f"no {known} among the columns {[*cells]!r:.1000}; name one with {key}")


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
        raise ValueError(f"{name!r} must be text or a number, and not empty")
    return value.strip()
