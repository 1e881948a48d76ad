"""Makes stretches of a policy's files from a model's tensors, wherever its own files have them."""

from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from node.protocol.fields import KiB
from node.runtime.model_files import weight_files
from node.transfer.layout import Tensor, tensors_in

_WIDTHS = {"F16": 2, "F32": 4}
# By asking for a few bytes at a time, an owner could guess its way through a private model.
_LEAST_PART = 4 * KiB


class LocalTensors:
    """The tensors of a model folder. Raises `UserError` or `OSError` if it is not whole."""

    def __init__(self, folder: Path) -> None:
        files = weight_files(folder)
        self._places = {each.name: (path, each) for path in files for each in tensors_in(path)}

    def stretch(self, layout: Sequence[Tensor], offset: int, size: int) -> bytes | None:
        """Of a file with this layout. None if anything in it is not one of these tensors."""
        parts = []
        end = offset + size
        first = max(0, bisect_right(layout, offset, key=lambda each: each.offset) - 1)
        for place in range(first, len(layout)):
            wanted = layout[place]
            if wanted.offset >= end:
                break
            start = max(offset, wanted.offset) - wanted.offset
            stop = min(end - wanted.offset, wanted.size)
            if stop - start >= min(_LEAST_PART, wanted.size):
                parts.append(self._read(wanted, start, stop - start))
        data = b"".join(parts)
        return data if len(data) == size else None

    def _read(self, wanted: Tensor, start: int, size: int) -> bytes:
        # Some models are stored without the name of their outermost module.
        names = (wanted.name, wanted.name.partition(".")[2])
        found = next((self._places[name] for name in names if name in self._places), None)
        if found is None or found[1].shape != wanted.shape:
            return b""
        path, held = found
        if held.dtype == wanted.dtype:
            return _bytes(path, held, start, size)
        width = _WIDTHS.get(held.dtype)
        if wanted.dtype != "BF16" or not width:
            return b""
        data = _bytes(path, held, start // 2 * width, size // 2 * width)
        return _to_bf16(np.frombuffer(data, f"<f{width}", len(data) // width))


def _bytes(path: Path, tensor: Tensor, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(tensor.offset + start)
        return file.read(max(0, min(size, tensor.size - start)))


def _to_bf16(values: np.ndarray) -> bytes:
    """To the nearest, and a tie to the even one, as torch rounds."""
    bits = values.astype("<f4").view("<u4")
    return bytes(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").data)
