"""Tools as one file, for friends."""

import math
import operator as operations
from fractions import Fraction
from typing import Literal

import pytest

from intellect_node import Error
from intellect_node._tools import schema_of, source_of

UNITS = {"dozen": 12, "gross": 144}
LOCK = object()


def scaled(number, times=1):
    return number if times == 0 else scaled(operations.mul(number, 2), times - 1)


def count(unit: Literal["dozen", "gross"]) -> str:
    """Counts.

    Args:
        unit: What to count in.
    """
    return str(Fraction(sum(scaled(math.isqrt(UNITS[each])) for each in [unit]), 4))


def locked() -> str:
    """Needs what no file can hold."""
    return str(LOCK)


def test_the_file_has_all_that_a_tool_uses_and_nothing_else():
    source, loaded = source_of([count]), {}
    exec(source, loaded)
    (again,) = loaded["TOOLS"]
    assert again("dozen") == count("dozen") == "3/2"
    assert schema_of(again) == schema_of(count)
    assert "LOCK" not in source


def test_a_tool_that_cannot_travel_is_refused_with_the_cause():
    with pytest.raises(Error, match="uses LOCK"):
        source_of([locked])
    with pytest.raises(Error, match="cannot be told of"):
        schema_of(scaled)
