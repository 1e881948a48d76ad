"""Decoding with our own attention. A prompt is stored and read once, however many continue it.

Each page gives partial scores to the rows that read it, and one softmax joins all of a row's. The
number of kernels in a step does not depend on the number of rows, or on their lengths.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, count

import torch
from transformers import PreTrainedModel

from node.engines.torch.pages import KvPages
from node.model.attention import Rule, attend_in_line, with_all_heads
from node.model.loading import hidden_states
from node.model.memory.needs import cache_type
from node.model.prefix_tree import TREE_TOKENS, grow_trees, pack_trees, paths_in, run_trees

_PROMPT_PAGE = 64
# A CPU's matrix product is slow with this few rows, and a weighted sum of rows is twice as fast.
_FEW_QUERIES = 8
# Powers of two are faster than those of e.
_BITS_A_NAT = math.log2(math.e)


@dataclass(frozen=True)
class _Row:
    """Where one sequence lies in the cache.

    `prompt` and `added` are holders of pages. `length` counts the tokens in both.
    """

    prompt: int
    added: int
    prompt_length: int
    length: int


@dataclass
class _Reading:
    """Who reads some pages in one step. An unused place names the row after the last."""

    pages: KvPages
    #: `[pages, readers]`: rows.
    readers: torch.Tensor
    #: `[pages, readers, tokens]`: how far a token is behind a reader's, or -1 for no token.
    behind: torch.Tensor
    _masks: dict[int | None, torch.Tensor] = field(default_factory=dict)
    _heads: torch.Tensor | None = None

    def heads(self, count: int) -> torch.Tensor:
        """For each page, head and reader, the place of that reader's head among all rows' heads."""
        if self._heads is None:
            own = torch.arange(count, device=self.readers.device)[:, None]
            self._heads = (self.readers[:, None] * count + own).flatten()
        return self._heads

    def masked(self, scores: torch.Tensor, scale: float, window: int | None) -> torch.Tensor:
        """Scales them in place, and takes those of tokens that are not seen to minus infinity."""
        pages, readers, tokens = self.behind.shape
        if window not in self._masks:
            unseen = (self.behind < 0) | (self.behind >= window) if window else self.behind < 0
            self._masks[window] = torch.where(unseen, -torch.inf, 0.0)[:, None, :, None]
        each = scores.view(pages, -1, readers, scores.shape[1], tokens)
        torch.add(self._masks[window], each, alpha=scale, out=each)
        return scores


class PagedDecoder:
    """A `Decoder` whose cache lies in pages.

    `page` is the number of tokens by which a row's own part of the cache grows.
    """

    def __init__(self, model: PreTrainedModel, page: int) -> None:
        self._model = model
        dtype = cache_type(model.dtype, model.device)
        self._prompts = KvPages(_PROMPT_PAGE, dtype)
        self._added = KvPages(page, dtype)
        self._rows: list[_Row] = []
        self._holders = count()
        self._held: dict[int, _Row] = {}

    def enter(self, sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        rows = [_Row(next(self._holders), next(self._holders), len(s), len(s)) for s in sequences]
        last: dict[int, torch.Tensor] = {}
        for trees in pack_trees(grow_trees(sequences), TREE_TOKENS):
            paths = paths_in(trees)
            first = len(self._prompts.places)
            nodes: list[int] = []
            for number, path in paths.items():
                nodes += path + path[-1:] * (-len(path) % _PROMPT_PAGE)
                for _ in range(0, len(path), _PROMPT_PAGE):
                    self._prompts.extend(rows[number].prompt)
            keep = partial(self._keep, first, self._tensor(nodes).view(-1, _PROMPT_PAGE))
            hidden = run_trees(self._model, trees, keep)[[path[-1] for path in paths.values()]]
            last.update(zip(paths, hidden, strict=True))
        self._rows += rows
        return torch.stack([last[number] for number in range(len(rows))])

    def _keep(
        self, first: int, nodes: torch.Tensor, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> None:
        for pages, new in zip(self._prompts.of_layer(layer, key[None]), (key, value), strict=True):
            pages[first : first + len(nodes)] = new[:, nodes].transpose(0, 1)

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        self._follow(parents)
        rows = self._rows
        size = self._added.size
        for row in rows:
            if (row.length - 1 - row.prompt_length) % size == 0:
                self._added.extend(row.added)
        pages = self._tensor([self._added.held[row.added][-1] for row in rows])
        slots = self._tensor([(row.length - 1 - row.prompt_length) % size for row in rows])
        readings = (self._read_prompts(), self._read_added())

        def attention(
            rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> torch.Tensor:
            self._store(rule.layer, pages, slots, key, value)
            queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
            output = _attend(rule, queries, readings)
            return output.to(value.dtype).flatten(1, 2).transpose(0, 1)[None]

        return hidden_states(self._model, list(tokens), [row.length - 1 for row in rows], attention)

    def hold(self, rows: Sequence[int]) -> list[int]:
        """Set a copy of each row aside, under a number, until it is extended or let go."""
        copies = [replace(self._rows[row], added=next(self._holders)) for row in rows]
        self._added.copy((self._rows[n].added, c.added) for n, c in zip(rows, copies, strict=True))
        self._held |= {each.added: each for each in copies}
        return [each.added for each in copies]

    def let_go(self, held: int) -> None:
        self._release([self._held.pop(held)])

    def drop_rows(self) -> None:
        self._follow([])

    def extend(self, held: Sequence[int], sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """As `enter`, for what was set aside and these tokens after it."""
        last = []
        for start, stop in _batches(list(map(len, sequences))):
            rows = [self._held.pop(each) for each in held[start:stop]]
            last.append(self._extend(rows, sequences[start:stop]))
        return torch.cat(last)

    def _extend(self, old: list[_Row], sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        sizes = list(map(len, sequences))
        size = self._added.size
        rows = [replace(row, length=row.length + n) for row, n in zip(old, sizes, strict=True)]
        self._rows += rows
        places: list[tuple[int, int]] = []
        positions: list[int] = []
        for row, first in zip(rows, (each.length for each in old), strict=True):
            positions += range(first, row.length)
            for place in range(first - row.prompt_length, row.length - row.prompt_length):
                if place % size == 0:
                    self._added.extend(row.added)
                places.append((self._added.held[row.added][-1], place % size))
        pages, slots = self._tensor(places).T
        stores = (self._prompts, self._added)
        owned = [
            (
                self._tensor(self._prompts.held[row.prompt]),
                self._tensor(self._added.held[row.added]),
            )
            for row in rows
        ]

        def attention(
            rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> torch.Tensor:
            self._store(rule.layer, pages, slots, key, value)
            outputs = []
            for row, own, queries in zip(rows, owned, query.split(sizes, 2), strict=True):
                lengths = (row.prompt_length, row.length - row.prompt_length)
                parts = [
                    [_in_line(each, held, length) for each in store.of_layer(rule.layer, key)]
                    for store, held, length in zip(stores, own, lengths, strict=True)
                ]
                keys, values = (
                    torch.cat(each, 2).to(query.dtype) for each in zip(*parts, strict=True)
                )
                outputs.append(attend_in_line(rule, *with_all_heads(queries, keys, values)))
            return torch.cat(outputs, 2)

        tokens = [token for each in sequences for token in each]
        hidden = hidden_states(self._model, tokens, positions, attention)
        return hidden[[end - 1 for end in accumulate(sizes)]]

    def _store(
        self, layer: int, pages: torch.Tensor, slots: torch.Tensor, *new: torch.Tensor
    ) -> None:
        for kept, each in zip(self._added.of_layer(layer, new[0]), new, strict=True):
            kept[pages, :, slots] = each[0].transpose(0, 1).to(kept.dtype)

    def _release(self, gone: Sequence[_Row]) -> None:
        """Frees the pages of these rows that no other still needs."""
        kept = [*self._rows, *self._held.values()]
        self._prompts.release({row.prompt for row in gone} - {row.prompt for row in kept})
        self._added.release({row.added for row in gone} - {row.added for row in kept})

    def _follow(self, parents: Sequence[int]) -> None:
        """The first child of a row takes over its pages, and any other gets copies."""
        old = self._rows
        rows = []
        forks = []
        for place, parent in enumerate(parents):
            row = old[parent]
            added = row.added
            if place and parent == parents[place - 1]:
                added = next(self._holders)
                forks.append((row.added, added))
            rows.append(_Row(row.prompt, added, row.prompt_length, row.length + 1))
        self._rows = rows
        self._release(old)
        self._added.copy(forks)

    def _read_prompts(self) -> _Reading:
        width = max(Counter(row.prompt for row in self._rows).values())
        readers: dict[int, list[int]] = {}
        for number, row in enumerate(self._rows):
            readers.setdefault(row.prompt, []).append(number)
        for each in readers.values():
            each += [len(self._rows)] * (width - len(each))
        return self._read(self._prompts, readers, [(0, row.prompt_length) for row in self._rows])

    def _read_added(self) -> _Reading:
        readers = {row.added: [number] for number, row in enumerate(self._rows)}
        return self._read(self._added, readers, [(r.prompt_length, r.length) for r in self._rows])

    def _read(
        self, pages: KvPages, readers: dict[int, list[int]], ranges: list[tuple[int, int]]
    ) -> _Reading:
        """Who reads these pages in this step.

        `readers` has the rows of each holder, and `ranges` each row's positions there.
        """
        order = {holder: number for number, holder in enumerate(readers)}
        nobody = [len(self._rows)] * len(next(iter(readers.values())))
        unused = [(len(order), 0)] * (pages.span - len(pages.places))
        held = [(order.get(holder, len(order)), place) for holder, place in pages.places]
        holder, place = self._tensor(held + unused).T
        rows = self._tensor([*readers.values(), nobody])[holder]
        facts = [(*each, row.length) for each, row in zip(ranges, self._rows, strict=True)]
        start, stop, length = self._tensor([*facts, (0, 0, 0)])[rows, None].unbind(3)
        offsets = place[:, None, None] * pages.size + torch.arange(pages.size, device=rows.device)
        positions = start + offsets
        return _Reading(pages, rows, torch.where(positions < stop, length - 1 - positions, -1))

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self._model.device)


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


def _in_line(store: torch.Tensor, pages: torch.Tensor, length: int) -> torch.Tensor:
    """The first tokens of these pages, as `[1, heads, tokens, head width]`."""
    return store[pages].transpose(0, 1).flatten(1, 2)[None, :, :length]


def _attend(rule: Rule, queries: torch.Tensor, readings: Sequence[_Reading]) -> torch.Tensor:
    """Attention over all the pages.

    `queries` is `[rows, KV heads, queries a head, head width]`, and so is the result.
    """
    stored = [reading.pages.of_layer(rule.layer, queries) for reading in readings]
    shape = queries.shape
    queries = torch.cat((queries, queries[:1])).flatten(0, 1)
    top = queries.new_full(queries.shape[:2], torch.finfo(torch.float32).min, dtype=torch.float32)
    heads = [reading.heads(shape[1]) for reading in readings]
    scores = []  # Each is [a page's head's reader, queries a head, tokens], in bits.
    for reading, readers, (keys, _) in zip(readings, heads, stored, strict=True):
        own = _product(queries.index_select(0, readers), keys.mT)
        scale = rule.scale
        if rule.softcap:
            own = rule.capped(own * scale)
            scale = 1
        scores.append(reading.masked(own, scale * _BITS_A_NAT, rule.window))
        best = scores[-1].amax(2)
        top.scatter_reduce_(0, readers[:, None].expand_as(best), best, "amax")
    total = torch.zeros_like(top)
    output = torch.zeros_like(queries, dtype=torch.float32)
    for readers, (_, values), own in zip(heads, stored, scores, strict=True):
        weights = own.sub_(top.index_select(0, readers)[..., None]).exp2_()
        total.index_add_(0, readers, weights.sum(2))
        output.index_add_(0, readers, _product(weights, values))
    return output.div_(total[..., None])[: -shape[1]].view(shape)


def _product(left: torch.Tensor, pages: torch.Tensor) -> torch.Tensor:
    """In fp32, with all the readers and queries of a page's head as one matrix."""
    # Scores in bf16 would be lost beside the large key biases of Qwen2.
    rows = left.to(pages.dtype)
    pages = pages.flatten(0, 1)
    rows = rows.view(len(pages), -1, left.shape[2])
    if pages.dtype != torch.float32:
        product = torch.bmm(rows, pages, out_dtype=torch.float32)
    elif pages.is_cpu and rows.shape[1] <= _FEW_QUERIES:
        numbers, starts = _bags(*rows.shape)
        table = pages.flatten(0, 1)
        product = torch.embedding_bag(table, numbers, starts, per_sample_weights=rows.flatten())[0]
    else:
        product = torch.bmm(rows, pages)
    return product.view(*left.shape[:2], -1)


@lru_cache(4)
def _bags(matrices: int, queries: int, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each query, the numbers of its matrix's rows among all; and where each query's begin."""
    numbers = torch.arange(matrices * depth, dtype=torch.int32).view(matrices, depth)
    starts = torch.arange(0, matrices * queries * depth, depth, dtype=torch.int32)
    return numbers.repeat_interleave(queries, 0).flatten(), starts
