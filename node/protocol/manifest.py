"""A checkpoint: its files, their shards, and the delta that leads to it from its parent."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType, field

from node.protocol.envelope import Record
from node.protocol.fields import Blob, Count, Digest, Fields, GiB, MiB

MAX_CHECKPOINT_SIZE = 4096 * GiB
#: The bytes of `DownweightedTasks.tasks` together, which is enough for 33 million tasks.
MAX_DOWNWEIGHTED_SIZE = 4 * MiB
# One plain name with a harmless suffix: no folders, no hidden files, no pickles, no code.
FILE_NAME = r"\A[0-9A-Za-z][0-9A-Za-z_.-]{0,127}\.(safetensors|json|jinja|txt|md|model)\Z"

Dtype = Literal["BF16", "F16", "F32", "U8"]
#: The two things that can be downloaded of a checkpoint.
Part = Literal["shards", "delta"]


class Patch(Fields, frozen=True):
    """One shard's part of a delta: bytes `offset` to `offset + size` of blob number `blob`.

    They make a shard out of the parent's shard `source`, or out of nothing if there is none.
    """

    codec: Annotated[str, Meta(max_length=16)]
    source: Digest | None
    blob: Count
    offset: Count
    size: Count


class Shard(Blob, frozen=True):
    """A stretch of a file. With no patch, the parent has this very shard, or there is no parent."""

    dtype: Dtype
    patch: Patch | None = None


class File(Fields, frozen=True):
    name: Annotated[str, Meta(pattern=FILE_NAME)]
    sha256: Digest
    shards: tuple[Shard, ...]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def is_weights(self) -> bool:
        return self.name.endswith(".safetensors")


class DownweightedTasks(Fields, frozen=True):
    """Tasks that are drawn only `weight` times as often as the others, for this policy's groups.

    `tasks` has a bit for each task of each source, the lowest first. Missing bits count as 0.
    """

    weight: Annotated[float, Meta(gt=0, le=1)]
    tasks: Annotated[tuple[bytes, ...], Meta(max_length=32)]

    def has(self, source: int, number: int) -> bool:
        byte, bit = divmod(number, 8)
        if source >= len(self.tasks) or byte >= len(self.tasks[source]):
            return False
        return bool(self.tasks[source][byte] >> bit & 1)


class Manifest(Record, frozen=True):
    """The owner's word on what one checkpoint is made of."""

    KIND = "manifest"
    LIMIT = 16 * MiB

    epoch: Count
    step: Count
    parent: Digest | None
    files: Annotated[tuple[File, ...], Meta(min_length=1, max_length=4096)]
    delta: tuple[Blob, ...] = ()
    downweighted: DownweightedTasks | UnsetType = field(default=UNSET, name="resting")

    def __post_init__(self) -> None:
        if len({file.name.lower() for file in self.files}) < len(self.files):
            raise ValueError("two files have the same name")
        if self.size > MAX_CHECKPOINT_SIZE:
            raise ValueError(f"the files hold {self.size} bytes; limit {MAX_CHECKPOINT_SIZE}")
        sizes: dict[str, int] = {}
        for _, _, shard in self.shards():
            if sizes.setdefault(shard.digest, shard.size) != shard.size:
                raise ValueError("one shard has two sizes")
            patch = shard.patch
            if patch and (
                patch.blob >= len(self.delta)
                or patch.offset + patch.size > self.delta[patch.blob].size
            ):
                raise ValueError("a patch lies outside the delta")

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def delta_size(self) -> int:
        return sum(blob.size for blob in self.delta)

    def pieces(self, part: Part) -> list[Blob]:
        """Each distinct one, in order. Peers name a piece by its place in this list."""
        every = self.delta if part == "delta" else [shard for _, _, shard in self.shards()]
        return list({piece.digest: piece for piece in every}.values())

    def shards(self) -> Iterator[tuple[str, int, Shard]]:
        """Each shard, after the name of its file and its offset there."""
        for file in self.files:
            offset = 0
            for shard in file.shards:
                yield file.name, offset, shard
                offset += shard.size


class CumulativeDelta(Manifest, frozen=True):
    """A later version's files, with one delta that leads to them from policy 0, its `parent`."""

    KIND = "shortcut"  # Stores hold signed records of this kind.
