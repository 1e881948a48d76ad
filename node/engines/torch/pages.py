"""Keys and values in pages of one size, which lie side by side with no gap between them.

So one batched product reads them all in place, however unequal their sequences are.
"""

from collections.abc import Iterable, Mapping

import torch

from node.engines.torch.rows import Read, Write
from node.model.devices import send


class KvPages:
    """A `KvCache` that is a pool of pages. `held` lists each holder's pages in order."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.size = size
        self.held: dict[int, list[int]] = {}
        #: For each page, its holder and its place in that holder's list.
        self.places: list[tuple[int, int]] = []
        self._dtype = dtype
        self._device = device
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def span(self) -> int:
        """The pages that are read: more than are held, since MPS compiles for each shape."""
        kept_bits = 5 if self._device.type == "cpu" else 3
        stride = 1 << max(0, len(self.places).bit_length() - kept_bits)
        return -(-len(self.places) // stride) * stride

    def reserve(self, lengths: Mapping[int, int]) -> None:
        for holder, length in lengths.items():
            while len(self.held.get(holder, ())) * self.size < length:
                self._extend(holder)

    def writer(self, spans: Iterable[tuple[int, int, int]]) -> Write:
        places = [
            (self.held[holder][token // self.size], token % self.size)
            for holder, start, stop in spans
            for token in range(start, stop)
        ]
        pages, slots = send(places, self._device).T

        def write(layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
            if layer not in self._layers:
                empty = key.new_empty(0, len(key), self.size, key.shape[2], dtype=self._dtype)
                self._layers[layer] = (empty.mT, empty)
            for kept, new in zip(self.of_layer(layer), (key, value), strict=True):
                kept[pages, :, slots] = new.transpose(0, 1).to(self._dtype)

        return write

    def reader(self, holder: int, length: int) -> Read:
        pages = send(self.held[holder], self._device)
        return lambda layer: [
            each[pages].transpose(0, 1).flatten(1, 2)[:, :length] for each in self.of_layer(layer)
        ]

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._move(
            {self._extend(new): page for old, new in pairs for page in self.held.get(old, ())}
        )

    def release(self, holders: Iterable[int]) -> None:
        freed = {page for holder in holders for page in self.held.pop(holder, ())}
        count = len(self.places) - len(freed)
        last = [page for page in range(count, len(self.places)) if page not in freed]
        moves = dict(zip(sorted(freed), last, strict=False))
        self._move(moves)
        for target, source in moves.items():
            holder, place = self.places[target] = self.places[source]
            self.held[holder][place] = target
        del self.places[count:]

    def of_layer(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values, each `[span, heads, size, head width]`."""
        span = self.span
        keys, values = self._with_room(layer)
        return keys[:span].mT, values[:span]

    def _extend(self, holder: int) -> int:
        pages = self.held.setdefault(holder, [])
        self.places.append((holder, len(pages)))
        pages.append(len(self.places) - 1)
        return pages[-1]

    def _with_room(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer at a time, so that growing takes little memory beside the pages themselves."""
        keys, values = self._layers[layer]
        if not self.span <= len(keys) <= 2 * self.span + 16:
            capacity = self.span * 9 // 8 + 4
            keys = _resized(keys, capacity)
            values = _resized(values, capacity)
            self._layers[layer] = (keys, values)
        return keys, values

    def _move(self, sources: dict[int, int]) -> None:
        if not sources:
            return
        targets, origins = send(list(sources.items()), self._device).T
        for layer in self._layers:
            for each in self._with_room(layer):
                each[targets] = each[origins]


def _resized(pages: torch.Tensor, capacity: int) -> torch.Tensor:
    # Zeros, because an unused place gets a weight of 0, and that times NaN would not be 0.
    resized = pages.new_zeros(capacity, *pages.shape[1:])
    resized[: len(pages)] = pages[:capacity]
    return resized
