"""Short parts of long texts, for messages."""

from node.prefixes import shared_length

_SHOWN = 60


def from_first_difference(one: str, other: str) -> tuple[str, str]:
    """Both texts, quoted, from a little before they part."""
    same = shared_length(one, other)
    start = max(0, same - _SHOWN // 2)
    return repr(one[start : start + _SHOWN]), repr(other[start : start + _SHOWN])
