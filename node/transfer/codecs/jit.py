"""How the codec's kernels are compiled: by numba at first use, so installing needs no compiler."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def kernel(function: F) -> F:
    """Compile without the GIL and without bounds checks: the kernel must bound its own indices."""
    try:
        return cast(F, numba.njit(nogil=True, error_model="numpy", cache=True)(function))
    except RuntimeError:  # No folder is writable, so every start compiles again.
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))
