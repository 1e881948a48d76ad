"""Log-probabilities as they travel with a verdict or a trusted group.

Each is a little-endian uint16. It counts 1,024ths of a nat below 0, so a ratio is right to 0.05%,
down to a probability of e^-64.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_STEPS = 1024
TOKEN_SIZE = 2


def pack_logprobs(logprobs: ArrayLike) -> bytes:
    return (
        np.rint(np.asarray(logprobs, np.float32) * -_STEPS).clip(0, 0xFFFF).astype("<u2").tobytes()
    )


def unpack_logprobs(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, "<u2").astype(np.float32) / np.float32(-_STEPS)
