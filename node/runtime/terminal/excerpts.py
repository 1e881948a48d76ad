"""Short parts of long texts, for messages."""

from itertools import takewhile

_SHOWN = 60


def from_first_difference(one: str, other: str) -> tuple[str, str]:
    """Both, quoted, from a little before they part."""
    same = sum(takewhile(bool, map(str.__eq__, one, other)))
    start = max(0, same - _SHOWN // 2)
    return repr(one[start : start + _SHOWN]), repr(other[start : start + _SHOWN])
