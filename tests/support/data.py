"""Outside test data, which lies beside the checkout and not in it."""

from pathlib import Path

import pytest

_FOLDER = Path(__file__).parents[3] / "shared" / "data"


def outside(name):
    if not (path := _FOLDER / name).exists():
        pytest.skip(f"the outside test data {name} is not in ../shared/data")
    return path
