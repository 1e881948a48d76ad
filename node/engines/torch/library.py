"""Decoding any model through the library's own forward pass and cache.

Only sequences of one length share a pass. Padding would allow more, but a recurrent layer may see
it, and then an honest sample would not match its validator's prefill.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from transformers import Cache, PreTrainedModel

from node.model.loading import run_body

_PREFILL_TOKENS = 8192
# With the library's cache, these give other results than in one pass, so they go without it.
_UNCACHED = ("dory", "moshi")
# The others count positions from their cache, but this one starts again at 0.
_NEEDS_POSITIONS = ("bamba",)


@dataclass
class _Batch:
    """Sequences of one length, which share a pass.

    `cache` is under the name by which the model gave it, which is also how it takes it back.
    """

    sequences: list[list[int]]
    cache: dict[str, Cache]


class LibraryDecoder:
    """A `Decoder` for any model, with a batch for each length of sequence."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._batches: list[_Batch] = []

    def enter(self, sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        entered = []
        for length, same in groupby(sequences, len):
            alike = [list(each) for each in same]
            size = max(1, _PREFILL_TOKENS // length)
            entered += [_Batch(alike[n : n + size], {}) for n in range(0, len(alike), size)]
        self._batches += entered
        return torch.cat([self._run(batch) for batch in entered])

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        places = [(n, row) for n, b in enumerate(self._batches) for row in range(len(b.sequences))]
        children = [(*places[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        self._batches = [
            self._followed(self._batches[number], [child[1:] for child in own])
            for number, own in groupby(children, lambda child: child[0])
        ]
        return torch.cat([self._run(batch) for batch in self._batches])

    def _followed(self, batch: _Batch, children: list[tuple[int, int]]) -> _Batch:
        rows = [row for row, _ in children]
        if rows != list(range(len(batch.sequences))):
            batch.sequences = [list(batch.sequences[row]) for row in rows]
            for cache in batch.cache.values():
                cache.reorder_cache(torch.tensor(rows, device=self._model.device))  # type: ignore[arg-type]
        for sequence, (_, token) in zip(batch.sequences, children, strict=True):
            sequence.append(token)
        return batch

    def _run(self, batch: _Batch) -> torch.Tensor:
        """A model that gives no cache of the usual kind reads its whole sequences every time."""
        new = [each[-1:] for each in batch.sequences] if batch.cache else batch.sequences
        kind = self._model.config.model_type
        options = dict[str, object](batch.cache)
        if batch.cache and kind in _NEEDS_POSITIONS:
            last = len(batch.sequences[0]) - 1
            options["position_ids"] = torch.full((len(new), 1), last, device=self._model.device)
        output = run_body(self._model, new, use_cache=kind not in _UNCACHED, **options)
        batch.cache = {name: each for name, each in output.items() if isinstance(each, Cache)}
        hidden: torch.Tensor = output["last_hidden_state"]
        return hidden[:, -1].clone()
