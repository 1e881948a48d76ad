"""Keys and values in pages of one size, which lie side by side with no gap between them.

So one batched product reads them all in place, however unequal their sequences are.
"""

from collections.abc import Iterable

import torch


class KvPages:
    """A pool of pages of keys and values.

    Each page belongs to a holder, which is a number. `held` lists a holder's pages in order.
    """

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.size = size
        self.held: dict[int, list[int]] = {}
        #: For each page, its holder and its place in that holder's list.
        self.places: list[tuple[int, int]] = []
        self._dtype = dtype
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def span(self) -> int:
        """The pages that are read: a few more than are held, since MPS compiles for each shape."""
        stride = 1 << max(0, len(self.places).bit_length() - 5)
        return -(-len(self.places) // stride) * stride

    def extend(self, holder: int) -> int:
        pages = self.held.setdefault(holder, [])
        self.places.append((holder, len(pages)))
        pages.append(len(self.places) - 1)
        return pages[-1]

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Give the second holder of each pair a copy of all that the first one holds."""
        self._move(
            {self.extend(new): page for old, new in pairs for page in self.held.get(old, ())}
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

    def of_layer(self, layer: int, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values, each `[span, heads, size, head width]` as `like` has them."""
        span = self.span
        if layer not in self._layers:
            shape = (0, like.shape[1], self.size, like.shape[-1])
            empty = like.new_empty(shape, dtype=self._dtype)
            self._layers[layer] = (empty.mT, empty)
        keys, values = self._with_room(layer)
        return keys[:span].mT, values[:span]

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
        for layer in self._layers:
            for each in self._with_room(layer):
                each[list(sources)] = each[list(sources.values())]


def _resized(pages: torch.Tensor, capacity: int) -> torch.Tensor:
    # Zeros, because an unused place gets a weight of 0, and that times NaN would not be 0.
    resized = pages.new_zeros(capacity, *pages.shape[1:])
    resized[: len(pages)] = pages[:capacity]
    return resized
