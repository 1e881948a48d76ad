"""How a table that peers can add to is kept from growing."""

from typing import Any


def keep_newest(table: dict[Any, Any], limit: int) -> None:
    """Drop the entries that were added first. To renew one, pop it and add it again."""
    while len(table) > limit:
        del table[next(iter(table))]
