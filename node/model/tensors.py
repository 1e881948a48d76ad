"""The tensors that a folder stores, by the names in its files. Quantised ones come expanded."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from node.errors import UserError
from node.model import int4
from node.runtime.model_files import read_object, weight_files
from node.runtime.watchdog import report_progress

Rows = slice | EllipsisType

_SCALES = "_scale_inv"
_PIECE_VALUES = 1 << 22
_UNQUANTISED = "use the model's unquantised checkpoint"


class StoredTensors:
    """The tensors in a folder's files.

    A file is mapped only while a tensor of it is in use, so reading them all takes no room.
    A matrix in 4 bits can be read as its stored parts, or expanded, under its usual name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._quantisation = quantisation_of(folder)
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        for path in weight_files(folder):
            with opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    self.files[key] = path
                    self.shapes[key] = torch.Size(file.get_slice(key).get_shape())
        #: The usual names of the matrices that are in 4 bits.
        self.in_int4: set[str] = set()
        if int4.is_int4(self._quantisation):
            self._add_expanded()

    def read(self, keys: Iterable[str], dtype: torch.dtype, rows: Rows = ...) -> list[torch.Tensor]:
        """Each in the type that it is stored in, or in `dtype` if it is quantised."""
        tensors = []
        for path, some in groupby(keys, self.files.__getitem__):
            with opened(path) as file:
                for key in some:
                    if key in self.in_int4:
                        (scales,) = self.read([key + int4.SCALE], dtype, rows)
                        tensor = int4.expand(file.get_tensor(key + int4.PACKED)[rows], scales)
                    else:
                        tensor = file.get_tensor(key)[rows]
                    is_plain = tensor.is_floating_point() and tensor.itemsize > 1
                    if dtype.is_floating_point and not is_plain:
                        tensor = (self._scales(key, tensor.dtype, rows) * tensor.float()).to(dtype)
                    tensors.append(tensor)
                    report_progress()
        return tensors

    def as_stored(self, key: str) -> torch.Tensor:
        """With no scaling and no expanding."""
        with opened(self.files[key]) as file:
            tensor: torch.Tensor = file.get_tensor(key)
        return tensor

    def are_equal(self, first: str, second: str) -> bool:
        if self.shapes[first] != self.shapes[second]:
            return False
        pairs = (self.read([first, second], torch.float32, r) for r in pieces(self.shapes[first]))
        return all(torch.equal(one.float(), other.float()) for one, other in pairs)

    def _add_expanded(self) -> None:
        for packed in [key for key in self.files if key.endswith(int4.PACKED)]:
            key = packed.removesuffix(int4.PACKED)
            with opened(self.files[packed]) as file:
                is_words = file.get_slice(packed).get_dtype() == "I32"
            shape = int4.expanded_shape(self.shapes[packed], self.shapes.get(key + int4.SCALE))
            if not is_words or shape is None:
                raise UserError(f"{packed} in {self.files[packed]} does not go with its scales")
            self.files[key] = self.files[packed]
            self.shapes[key] = shape
            self.in_int4.add(key)

    def _scales(self, key: str, dtype: torch.dtype, rows: Rows) -> torch.Tensor:
        """For each value in these rows. FP8 stores one for a matrix, or for each block of it."""
        what = f"{key} in {self.files[key]} is quantised ({dtype})"
        shape = self.shapes[key]
        if self._quantisation is None:
            raise UserError(f"{what}, but config.json has no quantization_config; {_UNQUANTISED}")
        if not dtype.is_floating_point or key + _SCALES not in self.files:
            raise UserError(f"{what}, but is not FP8 with a {key + _SCALES}; {_UNQUANTISED}")
        scales = self.as_stored(key + _SCALES)
        if not scales.is_floating_point():
            raise UserError(f"{what}, with scales of the type {scales.dtype}; {_UNQUANTISED}")
        if scales.numel() == 1:
            return scales.float().reshape(())
        block = _block(self._quantisation, len(shape))
        # For each dimension, the block of each index. One at an edge may be cut short.
        places = [torch.arange(size) // step for size, step in zip(shape, block, strict=False)]
        if not places or list(scales.shape) != [len(each.unique()) for each in places]:
            raise UserError(f"{what}, but its scales do not fit weight_block_size in config.json")
        scales = scales.float()
        for dimension, blocks in enumerate([places[0][rows], *places[1:]]):
            scales = scales.index_select(dimension, blocks)
        return scales


def pieces(shape: torch.Size) -> list[Rows]:
    """Cuts a tensor into stretches of rows, since one of embeddings or experts has gigabytes."""
    if shape.numel() <= _PIECE_VALUES:
        return [...]
    step = max(1, _PIECE_VALUES // shape[1:].numel())
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def stored_tensors(folder: Path) -> StoredTensors:
    """The folder's tensors, as the same object for as long as its files stay the same."""
    try:
        with os.scandir(folder) as entries:
            found = [(each.name, each.stat()) for each in entries if each.is_file()]
    except OSError as error:
        raise UserError(f"cannot read {folder}: {error.strerror}") from error
    marks = frozenset((name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in found)
    return _remembered(folder, marks)


def quantisation_of(folder: Path) -> dict[str, Any] | None:
    """The `quantization_config` of an FP8 model, or of a run's in 4 bits. Any other is refused."""
    path = folder / "config.json"
    if not path.exists():
        return None
    config = read_object(path)
    text = config.get("text_config")
    for part in (config, text if isinstance(text, dict) else {}):
        found = part.get("quantization_config")
        if found is not None:
            method = _method(found) if isinstance(found, dict) else None
            if method != "fp8" and not (method and int4.is_int4(found)):
                raise UserError(
                    f"{folder} is quantised with {method or 'an unnamed method'!s:.40}, "
                    f"and only fp8 and a run's own int4 can be read; {_UNQUANTISED}"
                )
            return dict(found)
    return None


def holds_int4(folder: Path) -> bool:
    return int4.is_int4(quantisation_of(folder))


def _method(quantisation: dict[str, Any]) -> object:
    in_bits = quantisation.get("load_in_4bit") or quantisation.get("load_in_8bit")
    return "bitsandbytes" if in_bits else quantisation.get("quant_method")


def _block(quantisation: dict[str, Any], dimensions: int) -> list[int]:
    """A block's length in each dimension, or nothing if the config gives none."""
    match quantisation.get("weight_block_size", [128, 128]):
        case [int(height), int(width)] if 0 < height < 1 << 31 and 0 < width < 1 << 31:
            return [1] * (dimensions - 2) + [height, width]
    return []


@lru_cache(maxsize=4)
def _remembered(folder: Path, marks: object) -> StoredTensors:
    return StoredTensors(folder)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
