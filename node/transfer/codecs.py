"""Lossless patches from one version of a shard to the next.

zstd   the new shard by itself
gaps   the distances between changed weights and the differences of their bit patterns, each
       split into byte planes, under zstd
"""

import numpy as np
import zstandard
from numpy.typing import NDArray

from node.errors import Refused
from node.protocol.manifest import Dtype

_WIDTHS: dict[Dtype, int] = {"BF16": 2, "F16": 2, "F32": 4, "U8": 1}


def make_patch(old: bytes, new: bytes, dtype: Dtype) -> tuple[str, bytes]:
    """A codec's name and its patch. `old` is empty if the shard has no earlier version."""
    width = _WIDTHS[dtype]
    if len(old) == len(new) and len(new) % width == 0:
        before, after = np.frombuffer(old, f"<i{width}"), np.frombuffer(new, f"<i{width}")
        changed = np.flatnonzero(before != after)
        difference = after[changed] - before[changed]
        zigzag = (difference << 1) ^ (difference >> (8 * width - 1))
        gaps = np.diff(changed, prepend=0).astype("<u4")
        patch = zstandard.compress(_planes(gaps) + _planes(zigzag), 1)
        if len(patch) < len(new) * 3 // 4:
            return "gaps", patch
    return "zstd", zstandard.compress(new, 1)


def apply_patch(codec: str, patch: bytes, old: bytes, size: int, dtype: Dtype) -> bytes:
    if codec == "zstd":
        return _expand(patch, size)
    if codec != "gaps":
        raise Refused("version", f"the codec {codec!r} is unknown here; upgrade intellect-node")
    width = _WIDTHS[dtype]
    if len(old) != size or size % width:
        raise Refused("bad-patch", "the patch does not fit its source")
    planes = _expand(patch, size // width * (4 + width))
    count, rest = divmod(len(planes), 4 + width)
    changed = np.cumsum(_from_planes(planes[: 4 * count], 4), dtype=np.int64)
    if rest or (count and changed[-1] >= size // width):
        raise Refused("bad-patch", "the patch reaches past its shard")
    zigzag = _from_planes(planes[4 * count :], width)
    values = np.frombuffer(old, f"<u{width}").copy()
    values[changed] += (zigzag >> 1) ^ -(zigzag & 1)
    return values.tobytes()


def _planes(values: NDArray[np.integer]) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_planes(data: bytes, width: int) -> NDArray[np.unsignedinteger]:
    return np.frombuffer(data, np.uint8).reshape(width, -1).T.copy().view(f"<u{width}")[:, 0]


def _expand(data: bytes, limit: int) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= limit:
            raise Refused("oversized", f"compressed data expands past its {limit} bytes")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise Refused("bad-patch", str(error)) from error
