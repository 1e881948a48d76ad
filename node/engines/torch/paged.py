"""Decoding by matrix products over pages, on any device. Rows that share a prompt read it once.

Each page gives partial scores to the rows that read it, and one softmax joins all of a row's. The
number of kernels in a step does not depend on the number of rows, or on their lengths.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from transformers import PreTrainedModel

from node.engines.batch_size import bucket_of
from node.engines.torch.pages import KvPages
from node.engines.torch.rows import RowDecoder
from node.model.attention import Rule
from node.model.loading import hidden_states
from node.model.memory.needs import cache_type

_PROMPT_PAGE = 64
# The holder of the page to which the rows write that only fill a batch up.
_SCRATCH = -1
# A CPU's matrix product is slow with this few rows, and a weighted sum of rows is twice as fast.
_FEW_QUERIES = 8
# Powers of two are faster than those of e.
_BITS_A_NAT = math.log2(math.e)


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


class PagedDecoder(RowDecoder):
    """A `Decoder` whose cache lies in pages.

    `page` is the number of tokens by which a row's own part of the cache grows.
    """

    def __init__(self, model: PreTrainedModel, page: int) -> None:
        dtype = cache_type(model.dtype, model.device)
        self._prompts = KvPages(_PROMPT_PAGE, dtype, model.device)
        self._added = KvPages(page, dtype, model.device)
        self._is_on_cpu = model.device.type == "cpu"
        super().__init__(model, self._prompts, self._added)

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        self.follow(parents)
        self._rows = rows = [row.longer(1) for row in self._rows]
        spans = [(row.added, row.added_length - 1, row.added_length) for row in rows]
        fillers = self._batch_size() - len(rows)
        spans += [(_SCRATCH, 0, 1)] * fillers
        self._added.reserve({holder: stop for holder, _, stop in spans})
        write = self._added.writer(spans)
        readings = (self._read_prompts(), self._read_added())

        def attention(
            rule: Rule, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> torch.Tensor:
            write(rule.layer, key[0], value[0])
            queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
            output = _attend(rule, queries, readings)
            return output.to(value.dtype).flatten(1, 2).transpose(0, 1)[None]

        positions = self._tensor([row.length - 1 for row in rows] + [0] * fillers)
        inputs = self._tensor([*tokens, *[0] * fillers])
        return hidden_states(self._model, inputs, positions, attention)[: len(rows)]

    def _batch_size(self) -> int:
        """On a GPU, rows that read nothing fill the batch up to one of a few sizes."""
        return len(self._rows) if self._is_on_cpu else bucket_of(len(self._rows))

    def _read_prompts(self) -> _Reading:
        width = max(Counter(row.prompt for row in self._rows).values())
        if not self._is_on_cpu:
            width = 1 << (width - 1).bit_length()
        nobody = self._batch_size()
        readers: dict[int, list[int]] = {}
        for number, row in enumerate(self._rows):
            readers.setdefault(row.prompt, []).append(number)
        for each in readers.values():
            each += [nobody] * (width - len(each))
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
        size = self._batch_size()
        nobody = [size] * len(next(iter(readers.values())))
        unused = [(len(order), 0)] * (pages.span - len(pages.places))
        held = [(order.get(holder, len(order)), place) for holder, place in pages.places]
        holder, place = self._tensor(held + unused).T
        rows = self._tensor([*readers.values(), *[nobody] * (size + 1 - len(readers))])[holder]
        facts = [(*each, row.length) for each, row in zip(ranges, self._rows, strict=True)]
        facts += [(0, 0, 0)] * (size + 1 - len(facts))
        start, stop, length = self._tensor(facts)[rows, None].unbind(3)
        offsets = place[:, None, None] * pages.size + torch.arange(pages.size, device=rows.device)
        positions = start + offsets
        return _Reading(pages, rows, torch.where(positions < stop, length - 1 - positions, -1))


def _attend(rule: Rule, queries: torch.Tensor, readings: Sequence[_Reading]) -> torch.Tensor:
    """Attention over all the pages.

    `queries` is `[rows, KV heads, queries a head, head width]`, and so is the result.
    """
    stored = [reading.pages.of_layer(rule.layer) for reading in readings]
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
    total = torch.full_like(top, torch.finfo(torch.float32).tiny)  # A row may read nothing.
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
