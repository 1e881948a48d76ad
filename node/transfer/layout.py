"""Where a checkpoint's files are cut into shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from node.errors import UserError
from node.protocol.fields import MiB
from node.protocol.manifest import Dtype
from node.runtime.nesting import parse_json

_MAX_HEADER_SIZE = 64 * MiB


@dataclass(frozen=True)
class Cut:
    """A shard to be. Cuts with one `label` hold the same weights in consecutive checkpoints."""

    offset: int
    size: int
    dtype: Dtype
    label: str


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: str
    offset: int
    size: int


def shard_size_for(total: int) -> int:
    """Small shards spread through a swarm soonest; about 4,096 keep the manifest small."""
    return min(16 * MiB, max(2 * MiB, 1 << (total // 4096).bit_length()))


def blob_size_for(total: int) -> int:
    """A delta is far smaller than its checkpoint, and needs as many pieces to spread as soon."""
    return shard_size_for(total) // 8


def cut_file(path: Path, shard_size: int) -> list[Cut]:
    """Cuts that cover the file, follow its tensors, and hold one dtype each.

    A tensor of at least a shard's size starts a shard of its own, so that a tensor that changes
    shape, or moves to another file, disturbs only the small ones next to it.
    """
    runs: list[Cut] = []
    for span in _spans(path):
        last = runs[-1] if runs else None
        if last and last.dtype == span.dtype and last.size + span.size <= shard_size:
            runs[-1] = Cut(last.offset, last.size + span.size, last.dtype, last.label + span.label)
        elif span.size:
            runs.append(span)
    return [
        Cut(run.offset + at, min(shard_size, run.size - at), run.dtype, f"{run.label}@{at}")
        for run in runs
        for at in range(0, run.size, shard_size)
    ]


def _spans(path: Path) -> Iterator[Cut]:
    """The tensors of a safetensors file, and whatever lies around them."""
    size = path.stat().st_size
    tensors = _tensors(path) if path.suffix == ".safetensors" else []
    position = 0
    for tensor in tensors:
        if not position <= tensor.offset <= tensor.offset + tensor.size <= size:
            raise UserError(f"{path} is cut short or damaged: {tensor.label} lies outside it")
        if position < tensor.offset:
            yield Cut(position, tensor.offset - position, "U8", f"{path.name}:{position};")
        yield tensor
        position = tensor.offset + tensor.size
    yield Cut(position, size - position, "U8", f"{path.name}:{position};")


def _tensors(path: Path) -> list[Cut]:
    cuts = []
    for each in tensors_in(path):
        dtype = cast(Dtype, each.dtype if each.dtype in get_args(Dtype) else "U8")
        cuts.append(Cut(each.offset, each.size, dtype, f"{each.name}{each.shape}{dtype};"))
    return cuts


def tensors_in(path: Path) -> list[Tensor]:
    """In the order in which they lie in a safetensors file. Only its header is read."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_SIZE:
            raise UserError(
                f"{path} is not a safetensors file: bad header "
                f"(over the limit of {_MAX_HEADER_SIZE // MiB} MiB)"
            )
        header = file.read(length)
    tensors = []
    try:
        for name, entry in parse_json(header).items():
            if name != "__metadata__":
                start, end = map(int, entry["data_offsets"])
                dtype, shape = str(entry["dtype"]), str(entry["shape"])
                tensors.append(Tensor(name, dtype, shape, 8 + length + start, end - start))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"{path} is not a safetensors file: bad header ({error})") from error
    return sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size))
