"""The sequences of a decoder that has our own attention: how they enter, fork, pause and leave.

A prompt is stored once, however many rows continue it. What a row adds to it is the row's own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count
from typing import Protocol

import torch
from transformers import PreTrainedModel

from node.model.attention import Rule, attend_in_line, with_all_heads
from node.model.devices import count_new_shapes, send
from node.model.loading import hidden_states
from node.model.prefix_tree import TREE_TOKENS, grow_trees, pack_trees, paths_in, run_trees

#: Stores a layer's keys and values, which are `[heads, tokens, head width]`.
Write = Callable[[int, torch.Tensor, torch.Tensor], None]
#: Gives a layer's keys and values in that same shape.
Read = Callable[[int], Sequence[torch.Tensor]]


class KvCache(Protocol):
    """Runs of keys and values. Each run belongs to a holder, which is a number."""

    def reserve(self, lengths: Mapping[int, int]) -> None:
        """Gives each of these holders room for that many tokens. Any run may move."""

    def writer(self, spans: Iterable[tuple[int, int, int]]) -> Write:
        """For the tokens of some holders, each from a start to a stop, laid end to end."""

    def reader(self, holder: int, length: int) -> Read:
        """For a holder's first tokens."""

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Gives the second holder of each pair a copy of all that the first one holds."""

    def release(self, holders: Iterable[int]) -> None:
        """Frees all that these hold."""


@dataclass(frozen=True)
class Row:
    """Where one sequence lies in the cache.

    `prompt` and `added` are holders. `length` counts the tokens of both.
    """

    prompt: int
    added: int
    prompt_length: int
    length: int

    @property
    def added_length(self) -> int:
        return self.length - self.prompt_length

    def longer(self, tokens: int) -> "Row":
        return Row(self.prompt, self.added, self.prompt_length, self.length + tokens)


class RowDecoder:
    """All of a decoder but its step. The two caches may be one."""

    def __init__(self, model: PreTrainedModel, prompts: KvCache, added: KvCache) -> None:
        self._model = model
        self._caches = (prompts, added)
        self._rows: list[Row] = []
        self._holders = count()
        self._held: dict[int, Row] = {}

    def enter(self, sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """Prefills these, as new rows after the last. Returns their final hidden states."""
        prompts, _ = self._caches
        rows = [Row(next(self._holders), next(self._holders), len(s), len(s)) for s in sequences]
        prompts.reserve({row.prompt: row.length for row in rows})
        last: dict[int, torch.Tensor] = {}
        for trees in pack_trees(grow_trees(sequences), TREE_TOKENS):
            paths = paths_in(trees)
            write = prompts.writer((rows[n].prompt, 0, len(path)) for n, path in paths.items())
            nodes = self._tensor([node for path in paths.values() for node in path])
            hidden = run_trees(self._model, trees, partial(_write_nodes, write, nodes))
            ends = self._tensor([path[-1] for path in paths.values()])
            last.update(zip(paths, hidden[ends], strict=True))
        self._rows += rows
        return torch.stack([last[number] for number in range(len(rows))])

    def follow(self, parents: Sequence[int]) -> None:
        """Row i becomes what row `parents[i]` was. `parents` never falls.

        The first child of a row takes over its cache, and any other gets a copy.
        """
        old = self._rows
        self._rows = []
        forks = []
        for place, parent in enumerate(parents):
            row = old[parent]
            if place and parent == parents[place - 1]:
                row = replace(row, added=next(self._holders))
                forks.append((old[parent].added, row.added))
            self._rows.append(row)
        self._release(old)
        self._caches[1].copy(forks)

    def hold(self, rows: Sequence[int]) -> list[int]:
        """Sets a copy of each row aside, under a number, until it is extended or let go."""
        copies = [replace(self._rows[row], added=next(self._holders)) for row in rows]
        pairs = [(self._rows[n].added, copy.added) for n, copy in zip(rows, copies, strict=True)]
        self._caches[1].copy(pairs)
        self._held |= {each.added: each for each in copies}
        return [each.added for each in copies]

    def let_go(self, held: int) -> None:
        self._release([self._held.pop(held)])

    def extend(self, held: Sequence[int], sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """As `enter`, for what was set aside and these tokens after it."""
        last = []
        for start, stop in _batches(list(map(len, sequences))):
            rows = [self._held.pop(each) for each in held[start:stop]]
            last.append(self._extend(rows, sequences[start:stop]))
        return torch.cat(last)

    def _extend(self, old: list[Row], sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        count_new_shapes(self._model.device)
        prompts, added = self._caches
        sizes = list(map(len, sequences))
        rows = [row.longer(size) for row, size in zip(old, sizes, strict=True)]
        self._rows += rows
        added.reserve({row.added: row.added_length for row in rows})
        pairs = list(zip(old, rows, strict=True))
        write = added.writer((row.added, was.added_length, row.added_length) for was, row in pairs)
        readers = [
            (prompts.reader(r.prompt, r.prompt_length), added.reader(r.added, r.added_length))
            for r in rows
        ]

        def attention(
            rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> torch.Tensor:
            write(rule.layer, key[0], value[0])
            outputs = []
            for own, queries in zip(readers, query.split(sizes, 2), strict=True):
                parts = zip(*(read(rule.layer) for read in own), strict=True)
                keys, values = (torch.cat(each, 1)[None].to(query.dtype) for each in parts)
                outputs.append(attend_in_line(rule, *with_all_heads(queries, keys, values)))
            return torch.cat(outputs, 2)

        tokens = self._tensor([token for each in sequences for token in each])
        positions = self._tensor([n for was, row in pairs for n in range(was.length, row.length)])
        hidden = hidden_states(self._model, tokens, positions, attention)
        return hidden[self._tensor([end - 1 for end in accumulate(sizes)])]

    def _release(self, gone: Sequence[Row]) -> None:
        """Frees the cache of these rows that no other still needs."""
        prompts, added = self._caches
        kept = [*self._rows, *self._held.values()]
        prompts.release({row.prompt for row in gone} - {row.prompt for row in kept})
        added.release({row.added for row in gone} - {row.added for row in kept})

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return send(values, self._model.device)


def _write_nodes(
    write: Write, nodes: torch.Tensor, layer: int, key: torch.Tensor, value: torch.Tensor
) -> None:
    write(layer, key[:, nodes], value[:, nodes])


def _batches(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Stretches that hold about as many tokens as a prefill's pass."""
    start = total = 0
    for place, size in enumerate(sizes):
        if total and total + size > TREE_TOKENS:
            yield start, place
            start = place
            total = 0
        total += size
    yield start, len(sizes)
