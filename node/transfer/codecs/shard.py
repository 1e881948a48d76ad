"""Lossless codecs for one shard.

planes    the shard by itself: the weights' first bytes, then their second, and so on, each
          under zstd if that is smaller. In practice the bytes that hold exponents shrink.
exponent  the change from an earlier version; see `node.transfer.codecs.exponent`
"""

import numpy as np
import zstandard

from node.errors import Refused
from node.protocol.fields import Bytes, KiB
from node.protocol.manifest import Dtype

_WIDTHS: dict[Dtype, int] = {"BF16": 2, "F16": 2, "F32": 4, "U8": 1}
_SAMPLE_SIZE = 16 * KiB
# Weights hold no repeats, so long matches are asked for: the gain is the Huffman stage's.
_WEIGHTS_ZSTD = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


def make_patch(old: bytes, new: bytes, dtype: Dtype) -> tuple[str, bytes]:
    """The smaller codec's name, and its patch. `old` is empty if there is no earlier version."""
    patches = {}
    if len(old) == len(new) and len(new) % _WIDTHS[dtype] == 0:
        from node.transfer.codecs import exponent

        patches["exponent"] = exponent.encode(old, new, dtype)
    if not patches or len(patches["exponent"]) > len(new) // 4:
        patches["planes"] = pack(new, dtype)
    return min(patches.items(), key=lambda item: len(item[1]))


def apply_patch(codec: str, patch: bytes, old: Bytes, size: int, dtype: Dtype) -> Bytes:
    if codec == "planes":
        return unpack(patch, size, dtype)
    if codec != "exponent":
        raise Refused("version", f"the codec {codec!r} is unknown here; upgrade intellect-node")
    if len(old) != size:
        raise Refused("bad-patch", "the patch does not fit its source")
    from node.transfer.codecs import exponent

    return exponent.decode(patch, old, dtype)


class Patcher:
    """`apply_patch` as an object, which can run in a child whose end frees numba's memory."""

    apply = staticmethod(apply_patch)


def pack(data: bytes, dtype: Dtype) -> bytes:
    """Each plane after its length, as uint32. A plane of full length is not compressed."""
    width = _width(len(data), dtype)
    compressor = zstandard.ZstdCompressor(compression_params=_WEIGHTS_ZSTD if width > 1 else None)
    parts = []
    for column in np.frombuffer(data, np.uint8).reshape(-1, width).T:
        plane = column.tobytes()
        sample = plane[len(plane) // 2 :][:_SAMPLE_SIZE] if len(plane) > _SAMPLE_SIZE else plane
        if len(compressor.compress(sample)) < 0.97 * len(sample):
            plane = min(plane, compressor.compress(plane), key=len)
        parts += [len(plane).to_bytes(4, "little"), plane]
    return b"".join(parts)


def unpack(packed: bytes, size: int, dtype: Dtype) -> Bytes:
    width = _width(size, dtype)
    result = bytearray(size)
    rest = memoryview(packed)
    for column in np.frombuffer(result, np.uint8).reshape(-1, width).T:
        end = 4 + int.from_bytes(rest[:4], "little")
        if end > len(rest):
            raise Refused("bad-patch", "the packed shard is cut short")
        plane, rest = rest[4:end], rest[end:]
        whole = plane if len(plane) == len(column) else _expand(plane, len(column))
        column[:] = np.frombuffer(whole, np.uint8)
    return result


def packs_well(data: bytes, dtype: Dtype) -> bool:
    """Judged from a sample, in microseconds."""
    start = max(0, len(data) // 2 - _SAMPLE_SIZE) // 4 * 4
    sample = data[start : start + 2 * _SAMPLE_SIZE]
    return len(pack(sample, dtype)) < 0.95 * len(sample)


def _width(size: int, dtype: Dtype) -> int:
    return 1 if size % _WIDTHS[dtype] else _WIDTHS[dtype]


def _expand(data: memoryview, size: int) -> bytes:
    try:
        stated = zstandard.frame_content_size(data)
        if stated != size:
            reason = "bad-patch" if 0 <= stated < size else "oversized"
            raise Refused(reason, f"compressed data does not expand to its stated {size} bytes")
        return zstandard.decompress(data)  # It stops with an error at the size in the frame.
    except zstandard.ZstdError as error:
        raise Refused("bad-patch", str(error)) from error
