"""Keeps every accepted group in a run's `rollouts/`, in tokens, within a limit on the disk.

A file is named STEP-FATE-TIME.parquet. Its step is that of `metrics.jsonl`: the one that trained on
its groups, or for the others, the one whose metrics count them.
"""

import asyncio
import json
import logging
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from node.protocol.fields import MiB
from node.protocol.observations import pack_observations
from node.protocol.run import Sampling
from node.runtime.disk import block_for_room
from node.runtime.files import writing_atomically
from trainer.pool.batches import AcceptedGroup
from trainer.state.strikes import tolerating

#: In a batch that was trained on, in one of a run that only generates, or in none.
Fate = Literal["trained", "batched", "unused"]
VERSION_KEY = b"intellect-node/kept-rollouts"
VERSION = b"1"
_SCHEMA = pa.schema(
    {
        "group": pa.string(),
        "sample": pa.int32(),
        "worker": pa.string(),
        "key": pa.string(),
        "policy": pa.int64(),
        "prompt": pa.binary(),
        "completion": pa.binary(),
        "observations": pa.binary(),
        "reward": pa.float64(),
        "parts": pa.string(),
        "verified": pa.bool_(),
        "truncated": pa.bool_(),
    },
    metadata={VERSION_KEY: VERSION},
)
# A reader of one group need not unpack a whole step.
_ROWS_AT_ONCE = 256
_MOST_HELD = 32 * MiB
_POLL_SECONDS = 5.0

log = logging.getLogger(__name__)


class RolloutFile(NamedTuple):
    """A file of kept rollouts, as its name describes it."""

    step: int
    fate: str
    path: Path


def files_in(folder: Path) -> list[RolloutFile]:
    """The files by step, and within one, the batch first."""
    files = []
    for path in folder.glob("[0-9]*-*-*.parquet"):
        step, fate, _ = path.name.split("-", 2)
        if step.isdigit():
            files.append(RolloutFile(int(step), fate, path))
    return sorted(files)


class RolloutStore:
    """Writes a run's groups to its folder, and deletes the oldest past `limit` bytes.

    `name_of` gives a key's name, and `policy_of` the policy for the groups of a step.
    """

    def __init__(
        self,
        folder: Path,
        limit: float,
        sampling: Sampling,
        name_of: Callable[[str], str],
        policy_of: Callable[[int], int],
    ) -> None:
        self._folder = folder
        self._limit = limit
        self._sampling = sampling
        self._name_of = name_of
        self._policy_of = policy_of
        self._unused: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
        self._held = 0
        self._sizes: dict[RolloutFile, int] = {}
        self._writing = asyncio.Lock()
        self._has_dropped = False

    def resume(self, step: int) -> None:
        """The weights have gone back to this step, so no later batch is in them."""
        for file in files_in(self._folder):
            if file.step > step and file.fate == "trained":
                file.path.rename(file.path.with_name(file.path.name.replace("trained", "unused")))
        self._sizes = {file: file.path.stat().st_size for file in files_in(self._folder)}

    def note_unused(self, accepted: AcceptedGroup, step: int) -> None:
        if self._limit:
            rows = self._rows([accepted])
            self._unused[step] += rows
            self._held += sum(len(row["prompt"]) + len(row["completion"]) for row in rows)

    async def keep(self, step: int, batch: list[AcceptedGroup], fate: Fate) -> None:
        if self._limit:
            async with self._writing:
                await asyncio.to_thread(lambda: self._write(step, fate, self._rows(batch)))
            await self._flush([each for each in self._unused if each <= step])

    async def close(self, last: int) -> None:
        """Writes what is held. The groups of steps that never came count for the last one."""
        last = max(1, last)
        for step in [each for each in self._unused if each > last]:
            self._unused[last].extend(self._unused.pop(step))
        await self._flush(list(self._unused))

    async def _flush(self, steps: list[int]) -> None:
        unused = {step: self._unused.pop(step) for step in steps}
        self._held = 0
        async with self._writing:
            for step, rows in unused.items():
                await asyncio.to_thread(self._write, step, "unused", rows)

    async def run(self) -> None:
        """Writes unused groups early when many are held. A step may pass over very many."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._held > _MOST_HELD:
                await self._flush(list(self._unused))

    def _rows(self, groups: Iterable[AcceptedGroup]) -> list[dict[str, Any]]:
        rows = []
        for accepted in groups:
            group = accepted.group
            key = accepted.key
            shared = {
                "group": f"{key[:16]}-{accepted.step}-{group.slot}",
                "key": key,
                "worker": self._name_of(key),
            }
            parts = accepted.grading.parts if accepted.grading else {}
            prompt = _packed(group.prompt)
            rows += [
                {
                    **shared,
                    "sample": n,
                    "policy": self._policy_of(accepted.step),
                    "prompt": prompt,
                    "completion": _packed(each.tokens),
                    "observations": pack_observations(each.observations),
                    "reward": group.rewards[n],
                    "parts": json.dumps({name: part[n] for name, part in parts.items()}),
                    "verified": bool(accepted.validator) or accepted.group.is_trusted,
                    "truncated": each.is_cut_off(self._sampling),
                }
                for n, each in enumerate(group.completions)
            ]
        return rows

    def _write(self, step: int, fate: Fate, rows: list[dict[str, Any]]) -> None:
        path = self._folder / f"{step:08}-{fate}-{time.time_ns():x}.parquet"
        file = RolloutFile(step, fate, path)
        table = pa.Table.from_pylist(rows, _SCHEMA)
        is_the_result = fate == "batched"

        def write() -> None:
            self._folder.mkdir(exist_ok=True)
            with writing_atomically(file.path, durable=is_the_result) as out:
                pq.write_table(table, out, compression="zstd", row_group_size=_ROWS_AT_ONCE)

        with nullcontext() if is_the_result else tolerating(f"keep the rollouts of step {step}"):
            block_for_room(write, self._folder)
            self._sizes[file] = file.path.stat().st_size
            self._make_room()

    def _make_room(self) -> None:
        """Those that were not trained on go first, and of each kind the oldest."""
        excess = sum(self._sizes.values()) - self._limit
        if excess <= 0:
            return
        if not self._has_dropped:
            log.warning("the kept rollouts have reached keep.rollouts_gb, so the oldest now go")
        self._has_dropped = True
        for file in sorted(self._sizes, key=lambda each: (each.fate != "unused", each)):
            if excess > 0:
                excess -= self._sizes.pop(file)
                file.path.unlink(missing_ok=True)


def _packed(tokens: tuple[int, ...]) -> bytes:
    return array("I", tokens).tobytes()
