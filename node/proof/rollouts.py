"""Groups of rollouts, and the Parquet file in which they are submitted.

The file has a row for each sample. Token ids are little-endian uint32 in a binary column, and
nothing is compressed: a list column or a compressed page can claim gigabytes in a few bytes, and
the reader would allocate them before anything could be checked.

The reward is NaN throughout a group in which no sample has a score.

Version 2 has three more columns, for episodes and failures. In it a group that failed has one row.
Version 3 is for trusted work. It adds the log-probabilities, and its proofs are empty.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from node.errors import Refused
from node.proof.logprobs import TOKEN_SIZE
from node.protocol.episodes import MAX_ATTRIBUTES, Outcome
from node.protocol.fields import MAX_SENTENCE, KiB, decode, encode
from node.protocol.observations import Observation, pack_observations, turns_of, unpack_observations
from node.protocol.pool import MAX_FILES_SIZE
from node.protocol.run import MAX_REWARD, Recipe, Sampling, is_plugin
from node.protocol.tasks import CHUNK_TOKENS, PROOF_SIZE

_VERSION_KEY = b"intellect-node/rollouts"
_COLUMNS = {
    "slot": pa.int64(),
    "sample": pa.int32(),
    "prompt": pa.binary(),
    "completion": pa.binary(),
    "proofs": pa.binary(),
    "reward": pa.float64(),
}
_FOR_EPISODES = {"observations": pa.binary(), "outcome": pa.binary(), "failure": pa.string()}
_SCHEMA = pa.schema(_COLUMNS, metadata={_VERSION_KEY: b"1"})
_EPISODES_SCHEMA = pa.schema(_COLUMNS | _FOR_EPISODES, metadata={_VERSION_KEY: b"2"})
_TRUSTED_SCHEMA = pa.schema(
    _COLUMNS | _FOR_EPISODES | {"logprobs": pa.binary()}, metadata={_VERSION_KEY: b"3"}
)


@dataclass(frozen=True)
class Completion:
    """One sample of a group.

    `tokens` are those that the model drew. Only they are proved, credited and trained on.
    """

    tokens: tuple[int, ...]
    proofs: tuple[bytes, ...]
    #: In an episode, what came between them.
    observations: tuple[Observation, ...] = ()
    outcome: Outcome | None = None
    #: Of its tokens, by the engine that drew them. Only trusted work has these, in place of proofs.
    logprobs: bytes = field(default=b"", kw_only=True)

    @property
    def length(self) -> int:
        return len(self.tokens) + sum(len(each.tokens) for each in self.observations)

    @property
    def last_reply(self) -> tuple[int, ...]:
        return self.tokens[self.observations[-1].after if self.observations else 0 :]

    def turns(self) -> Iterator[tuple[tuple[int, ...], tuple[int, ...] | None]]:
        return turns_of(self.tokens, self.observations)

    def is_cut_off(self, sampling: Sampling) -> bool:
        return self.outcome.is_truncated if self.outcome else sampling.cuts_off(self.tokens)


@dataclass(frozen=True)
class Group:
    """The samples that a worker drew for one slot, all of one prompt."""

    slot: int
    prompt: tuple[int, ...]
    completions: tuple[Completion, ...]
    #: Empty if no completion has a score.
    rewards: tuple[float, ...]
    #: For the learner, those of every token under the policy that drew it, if they are known.
    logprobs: bytes = field(default=b"", kw_only=True)
    #: Why its environment or its grading failed, by the worker's word. It then has only its slot.
    failure: str = field(default="", kw_only=True)

    @property
    def has_signal(self) -> bool:
        """Whether any advantage is non-zero."""
        return len(set(self.rewards)) > 1

    @property
    def is_trusted(self) -> bool:
        """Whether it has no proofs. `read_groups` takes such a group only from a trusted key."""
        return any(completion.logprobs for completion in self.completions)

    def cut_off(self, sampling: Sampling) -> list[bool]:
        return [each.is_cut_off(sampling) for each in self.completions]

    def without_proofs(self) -> "Group":
        bare = tuple(replace(completion, proofs=()) for completion in self.completions)
        return Group(self.slot, self.prompt, bare, self.rewards)

    @property
    def token_count(self) -> int:
        return sum(len(completion.tokens) for completion in self.completions)

    @property
    def observed_count(self) -> int:
        return sum(len(o.tokens) for each in self.completions for o in each.observations)


def write_groups(groups: Sequence[Group]) -> bytes:
    rows = [
        {
            "slot": group.slot,
            "sample": sample,
            "prompt": _pack(group.prompt),
            "completion": _pack(completion.tokens),
            "proofs": b"".join(completion.proofs),
            "reward": group.rewards[sample] if group.rewards else math.nan,
            "observations": pack_observations(completion.observations),
            "outcome": encode(completion.outcome) if completion.outcome else b"",
            "failure": group.failure,
            "logprobs": completion.logprobs,
        }
        for group in groups
        for sample, completion in enumerate(group.completions or [Completion((), ())])
    ]
    schema = _EPISODES_SCHEMA if any(row["outcome"] or row["failure"] for row in rows) else _SCHEMA
    if any(group.is_trusted for group in groups):
        schema = _TRUSTED_SCHEMA
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pylist(rows, schema)
    pq.write_table(table, sink, compression="none", use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue())


def read_groups(
    data: bytes,
    slots: Sequence[int],
    recipe: Recipe,
    has_proofs: bool = True,
    is_trusted: bool = False,
) -> list[Group]:
    """The whole groups of exactly these slots, with every value in bounds, or `Refused`.

    If its author `is_trusted`, the file may have log-probabilities in place of proofs.
    """
    if len(data) > MAX_FILES_SIZE:
        raise Refused("oversized", f"a Parquet file of {len(data)} bytes; limit {MAX_FILES_SIZE}")
    size = recipe.sampling.group_size
    rows: list[dict[str, Any]] = []
    try:
        schemas = [_SCHEMA]
        if recipe.sampling.max_turns or not recipe.is_graded_by_owner:  # A group may then fail.
            schemas.append(_EPISODES_SCHEMA)
        if is_trusted:
            schemas.append(_TRUSTED_SCHEMA)
        file = _open(data, len(slots) * size, schemas)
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
    by_slot = [list(alike) for _, alike in groupby(rows, lambda row: row["slot"])]
    is_whole = [each[0]["slot"] for each in by_slot] == list(slots) and all(
        _has_every_sample(each, size) for each in by_slot
    )
    if not is_whole:
        raise Refused("whole-groups", f"expected samples 0 to {size - 1} of each slot, in order")
    return [_group(each, recipe, has_proofs) for each in by_slot]


def _has_every_sample(rows: list[dict[str, Any]], size: int) -> bool:
    expected = 1 if rows[0].get("failure") else size
    return [row["sample"] for row in rows] == list(range(expected))


def _open(data: bytes, rows: int, schemas: Sequence[pa.Schema]) -> pq.ParquetFile:
    file = pq.ParquetFile(
        pa.BufferReader(data), thrift_string_size_limit=64 * KiB, thrift_container_size_limit=1024
    )
    version = (file.metadata.metadata or {}).get(_VERSION_KEY)
    schema = next((each for each in schemas if each.metadata[_VERSION_KEY] == version), _SCHEMA)
    if not file.schema_arrow.equals(schema):
        raise Refused("schema", f"expected exactly the columns {', '.join(schema.names)}")
    expected = schema.metadata[_VERSION_KEY]
    if version != expected:
        raise Refused("version", f"the Parquet file is not in rollout format {expected.decode()}")
    fewest = 1 if "failure" in schema.names else rows
    if not fewest <= file.metadata.num_rows <= rows or file.metadata.num_row_groups != 1:
        raise Refused("whole-groups", f"expected one row group of {rows} rows")
    columns = file.metadata.row_group(0)
    if any(columns.column(index).compression != "UNCOMPRESSED" for index in range(len(schema))):
        raise Refused("schema", "the Parquet file is compressed")
    return file


def _group(rows: list[dict[str, Any]], recipe: Recipe, has_proofs: bool) -> Group:
    if failure := rows[0].get("failure"):
        return Group(rows[0]["slot"], (), (), (), failure=failure[:MAX_SENTENCE])
    if len({row["prompt"] for row in rows}) > 1:
        raise Refused("whole-groups", "the samples of a group have different prompts")
    has_plugins = any(is_plugin(source.reward) for source in recipe.sources)
    low, high = (-MAX_REWARD, MAX_REWARD) if has_plugins else (0, 1)
    rewards = tuple(row["reward"] for row in rows)
    if has_plugins and all(map(math.isnan, rewards)):
        rewards = ()
    if not all(low <= each <= high for each in rewards):
        raise Refused("bounds", f"a reward is not between {low:g} and {high:g}")
    completions = [_completion(row, recipe, has_proofs) for row in rows]
    prompt = _unpack(rows[0]["prompt"], recipe.longest_prompt, recipe.model.vocabulary)
    return Group(rows[0]["slot"], prompt, tuple(completions), rewards)


def _completion(row: dict[str, Any], recipe: Recipe, has_proofs: bool) -> Completion:
    most = recipe.sampling.max_tokens
    vocabulary = recipe.model.vocabulary
    proofs = row["proofs"]
    tokens = _unpack(row["completion"], most, vocabulary)
    logprobs = row.get("logprobs", b"")
    if "logprobs" in row and len(logprobs) != TOKEN_SIZE * len(tokens):
        raise Refused("bounds", f"{len(logprobs)} bytes are not those of {len(tokens)} tokens")
    is_proved = has_proofs and not logprobs
    expected = math.ceil(len(tokens) / CHUNK_TOKENS) * PROOF_SIZE if is_proved else 0
    if len(proofs) != expected:
        raise Refused("proofs", f"{len(proofs)} bytes of proof for {len(tokens)} tokens")
    each = tuple(proofs[i : i + PROOF_SIZE] for i in range(0, len(proofs), PROOF_SIZE))
    if not row.get("outcome"):
        return Completion(tokens, each, logprobs=logprobs)
    if not recipe.sampling.max_turns:
        raise Refused("schema", "the run has no episodes")
    if len(row["outcome"]) > MAX_ATTRIBUTES + 256:
        raise Refused("oversized", f"an episode's outcome of {len(row['outcome'])} bytes")
    outcome = decode(row["outcome"], Outcome)
    if not abs(outcome.reward or 0.0) <= MAX_REWARD:
        raise Refused("bounds", f"an episode's reward is not within {MAX_REWARD:g} of 0")
    observed = unpack_observations(row["observations"], len(tokens), most - len(tokens), vocabulary)
    return Completion(tokens, each, observed, outcome, logprobs=logprobs)


def _pack(tokens: tuple[int, ...]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def _unpack(data: bytes, most: int, vocabulary: int) -> tuple[int, ...]:
    if len(data) % 4 or not 1 <= len(data) // 4 <= most:
        raise Refused("bounds", f"{len(data)} bytes are not 1 to {most} token ids")
    tokens = struct.unpack(f"<{len(data) // 4}I", data)
    if max(tokens) >= vocabulary:
        raise Refused("bounds", f"token {max(tokens)} is outside the vocabulary of {vocabulary}")
    return tokens
