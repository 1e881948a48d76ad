"""The files of a Hugging Face model folder, as far as they can be read without torch."""

import re
from pathlib import Path
from typing import Any

from node.errors import UserError
from node.protocol.fields import MiB
from node.runtime.nesting import parse_json
from node.runtime.reading import read_limited

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
#: Marks a folder whose adapter counts. In any other, it may be merged into the weights already.
ADAPTED = "adapter.txt"
# The index of a model of a trillion parameters has 14 MB.
_MAX_INDEX_SIZE = 64 * MiB
_NUMBERED = re.compile(r"(.+)-\d{5}-of-(\d{5})\.safetensors")


def read_object(path: Path, limit: int = 16 * MiB) -> dict[str, Any]:
    try:
        found = parse_json(read_limited(path, limit))
    except ValueError as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(found, dict):
        raise UserError(f"cannot read {path}: it does not hold a JSON object")
    return found


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTED).exists()


def weight_files(folder: Path) -> list[Path]:
    """The files that count, chosen as transformers does: the whole one, or else the index's.

    In a folder with neither, which transformers would not load, every safetensors file counts.
    """
    if (folder / WHOLE).is_file():
        return [folder / WHOLE]
    if (folder / INDEX).is_file():
        names = indexed_files(folder / INDEX)
        authority = f"which {INDEX} names"
    else:
        names = _unindexed(folder)
        authority = "which the names of its other files call for"
    for name in sorted(names):
        if not (folder / name).is_file():
            raise UserError(f"{folder} lacks {name}, {authority}")
    return [folder / name for name in sorted(names)]


def indexed_files(index: Path) -> set[str]:
    places = read_object(index, _MAX_INDEX_SIZE).get("weight_map")
    if not places or not isinstance(places, dict):
        raise UserError(f"cannot read {index}: it has no weight_map")
    for name in places.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\\0]{1,200}\.safetensors", name):
            raise UserError(f"{index} names {name!r:.80}, which is no safetensors file beside it")
    return set(places.values())


def indexed_size(index: Path) -> int:
    """The bytes of all the weights, or 0 if the index does not say."""
    match read_object(index, _MAX_INDEX_SIZE):
        case {"metadata": {"total_size": int(size)}} if 0 < size < 1 << 50:
            return size
    return 0


def _unindexed(folder: Path) -> set[str]:
    names = {path.name for path in folder.glob("*.safetensors")} - {ADAPTER_WEIGHTS}
    series = {match.groups() for match in map(_NUMBERED.fullmatch, names) if match}
    for stem, count in series:
        # Some series count from 0, and end either at their count or just before it.
        first = 0 if f"{stem}-00000-of-{count}.safetensors" in names else 1
        numbers = range(first, first + int(count))
        names |= {f"{stem}-{number:05}-of-{count}.safetensors" for number in numbers}
    return names
