"""How deeply a document that a user or a stranger wrote may be nested. No I/O."""

import json
from typing import Any, TypeVar

#: Real documents have about five levels. Code that walks one by recursion fails at a few hundred.
MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_CONTAINERS = (dict, list, tuple)

T = TypeVar("T")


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
    """The value in the text. Whatever is wrong with it, the error is a `ValueError`."""
    try:
        return shallow(json.loads(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
