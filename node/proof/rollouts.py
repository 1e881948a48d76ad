"""Groups of rollouts, and the Parquet file in which they are submitted.

The file has a row for each sample. Token ids are little-endian uint32 in a binary column, and
nothing is compressed: a list column or a compressed page can claim gigabytes in a few bytes, and
the reader would allocate them before anything could be checked.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from node.errors import Refused
from node.protocol.fields import KiB
from node.protocol.pool import MAX_FILES_SIZE
from node.protocol.run import MAX_REWARD, Recipe, is_plugin
from node.protocol.tasks import CHUNK_TOKENS, PROOF_SIZE

_VERSION_KEY, _VERSION = b"intellect-node/rollouts", b"1"
_SCHEMA = pa.schema(
    {
        "slot": pa.int64(),
        "sample": pa.int32(),
        "prompt": pa.binary(),
        "completion": pa.binary(),
        "proofs": pa.binary(),
        "reward": pa.float64(),
    },
    metadata={_VERSION_KEY: _VERSION},
)


class Observation(NamedTuple):
    """Tokens that an environment put in `after` this many of the model's own."""

    after: int
    tokens: tuple[int, ...]


def interleaved(
    tokens: Sequence[int], observations: Sequence[Observation]
) -> tuple[list[int], list[int]]:
    """An episode as one sequence, and the place in it of each of the model's tokens."""
    sequence, places, start = list[int](), list[int](), 0
    for after, observed in (*observations, (len(tokens), ())):
        places += range(len(sequence), len(sequence) + after - start)
        sequence += (*tokens[start:after], *observed)
        start = after
    return sequence, places


@dataclass(frozen=True)
class Completion:
    """`tokens` are those that the model drew. Only they are proved, credited and trained on."""

    tokens: tuple[int, ...]
    proofs: tuple[bytes, ...]
    #: In an episode, what came between them.
    observations: tuple[Observation, ...] = ()


@dataclass(frozen=True)
class Group:
    slot: int
    prompt: tuple[int, ...]
    completions: tuple[Completion, ...]
    rewards: tuple[float, ...]
    #: For the learner, those of every token under the policy that drew it, if they are known.
    logprobs: bytes = field(default=b"", kw_only=True)

    @property
    def has_signal(self) -> bool:
        """Whether any advantage is non-zero."""
        return len(set(self.rewards)) > 1

    def without_proofs(self) -> "Group":
        bare = tuple(replace(completion, proofs=()) for completion in self.completions)
        return Group(self.slot, self.prompt, bare, self.rewards)

    @property
    def token_count(self) -> int:
        return sum(len(completion.tokens) for completion in self.completions)


def write_groups(groups: Sequence[Group]) -> bytes:
    rows = [
        {
            "slot": group.slot,
            "sample": sample,
            "prompt": _pack(group.prompt),
            "completion": _pack(completion.tokens),
            "proofs": b"".join(completion.proofs),
            "reward": group.rewards[sample],
        }
        for group in groups
        for sample, completion in enumerate(group.completions)
    ]
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pylist(rows, _SCHEMA)
    pq.write_table(table, sink, compression="none", use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue())


def read_groups(
    data: bytes, slots: Sequence[int], recipe: Recipe, has_proofs: bool = True
) -> list[Group]:
    """The whole groups of exactly these slots, with every value in bounds, or `Refused`."""
    if len(data) > MAX_FILES_SIZE:
        raise Refused("oversized", f"a Parquet file of {len(data)} bytes; limit {MAX_FILES_SIZE}")
    size = recipe.sampling.group_size
    rows: list[dict[str, Any]] = []
    try:
        file = _open(data, len(slots) * size)
        unpacked = 0
        for batch in file.iter_batches(batch_size=16, use_threads=False):
            unpacked += batch.nbytes
            if unpacked > 2 * len(data):
                raise Refused("oversized", "the Parquet file expands beyond its own size")
            if any(column.null_count for column in batch.columns):
                raise Refused("schema", "the Parquet file holds nulls")
            rows += batch.to_pylist()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise Refused("parquet", f"the file cannot be read: {error}") from error
    places = [(slot, sample) for slot in slots for sample in range(size)]
    if [(row["slot"], row["sample"]) for row in rows] != places:
        raise Refused("whole-groups", f"expected samples 0 to {size - 1} of each slot, in order")
    return [
        _group(rows[start : start + size], recipe, has_proofs)
        for start in range(0, len(rows), size)
    ]


def _open(data: bytes, rows: int) -> pq.ParquetFile:
    file = pq.ParquetFile(
        pa.BufferReader(data), thrift_string_size_limit=64 * KiB, thrift_container_size_limit=1024
    )
    if not file.schema_arrow.equals(_SCHEMA):
        raise Refused("schema", f"expected exactly the columns {', '.join(_SCHEMA.names)}")
    if (file.metadata.metadata or {}).get(_VERSION_KEY) != _VERSION:
        raise Refused("version", f"the Parquet file is not in rollout format {_VERSION.decode()}")
    if file.metadata.num_rows != rows or file.metadata.num_row_groups != 1:
        raise Refused("whole-groups", f"expected one row group of {rows} rows")
    columns = file.metadata.row_group(0)
    if any(columns.column(index).compression != "UNCOMPRESSED" for index in range(len(_SCHEMA))):
        raise Refused("schema", "the Parquet file is compressed")
    return file


def _group(rows: list[dict[str, Any]], recipe: Recipe, has_proofs: bool) -> Group:
    if len({row["prompt"] for row in rows}) > 1:
        raise Refused("whole-groups", "the samples of a group have different prompts")
    has_plugins = any(is_plugin(source.reward) for source in recipe.sources)
    low, high = (-MAX_REWARD, MAX_REWARD) if has_plugins else (0, 1)
    if not all(low <= row["reward"] <= high for row in rows):
        raise Refused("bounds", f"a reward is not between {low:g} and {high:g}")
    completions = []
    for row in rows:
        tokens = _unpack(row["completion"], recipe.sampling.max_tokens, recipe.model.vocabulary)
        proofs = row["proofs"]
        if len(proofs) != math.ceil(len(tokens) / CHUNK_TOKENS) * PROOF_SIZE * has_proofs:
            raise Refused("proofs", f"{len(proofs)} bytes of proof for {len(tokens)} tokens")
        starts = range(0, len(proofs), PROOF_SIZE)
        completions.append(Completion(tokens, tuple(proofs[i : i + PROOF_SIZE] for i in starts)))
    prompt = _unpack(rows[0]["prompt"], recipe.longest_prompt, recipe.model.vocabulary)
    return Group(rows[0]["slot"], prompt, tuple(completions), tuple(row["reward"] for row in rows))


def _pack(tokens: tuple[int, ...]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def _unpack(data: bytes, most: int, vocabulary: int) -> tuple[int, ...]:
    if len(data) % 4 or not 1 <= len(data) // 4 <= most:
        raise Refused("bounds", f"{len(data)} bytes are not 1 to {most} token ids")
    tokens = struct.unpack(f"<{len(data) // 4}I", data)
    if max(tokens) >= vocabulary:
        raise Refused("bounds", f"token {max(tokens)} is outside the vocabulary of {vocabulary}")
    return tokens
