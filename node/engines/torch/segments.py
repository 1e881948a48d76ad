"""Keys and values in one tensor a layer, where each holder's tokens lie in one unbroken segment.

A fused kernel reads a segment by its start and its length, so no shape depends on either. A segment
that is outgrown moves to the end, and when the end is reached, all are packed together again.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from node.engines.torch.rows import Read, Write
from node.model.devices import send

#: The place of a token that nobody holds. The rows that only fill a batch up write there.
SCRATCH = 0
# A segment has room for a sixteenth more than was asked for, and for at least this many more.
_LEAST_HEADROOM = 32


@dataclass(frozen=True)
class _Segment:
    """`length` is what was last reserved, and so bounds what has been written."""

    start: int
    length: int
    capacity: int


class KvSegments:
    """A `KvCache` for a GPU.

    It starts with room for `expected` tokens, and doubles. Past `most` it grows only as it must.
    """

    def __init__(self, expected: int, most: int, dtype: torch.dtype, device: torch.device) -> None:
        #: When this changes, so have the addresses of all layers.
        self.size = _with_slack(_with_headroom(min(expected, most)))
        self._most = _with_slack(_with_headroom(most))
        self._dtype = dtype
        self._device = device
        self._segments: dict[int, _Segment] = {}
        self._end = SCRATCH + 1
        self._layers: dict[int, torch.Tensor] = {}

    def start_of(self, holder: int) -> int:
        return self._segments[holder].start

    def of_layer(self, layer: int) -> torch.Tensor:
        """Keys and values, as `[2, tokens, heads, head width]`."""
        return self._layers[layer]

    def reserve(self, lengths: Mapping[int, int]) -> None:
        outgrown = {}
        for holder, length in lengths.items():
            old = self._segments.get(holder)
            if old and length <= old.capacity:
                self._segments[holder] = _Segment(old.start, length, old.capacity)
            else:
                outgrown[holder] = length
        self._place(outgrown, {})

    def writer(self, spans: Iterable[tuple[int, int, int]]) -> Write:
        runs = [(self.start_of(holder) + start, stop - start) for holder, start, stop in spans]
        places = self._places(runs)
        return lambda layer, key, value: self.write(layer, places, key, value)

    def write(self, layer: int, places: torch.Tensor, *new: torch.Tensor) -> None:
        """Stores keys and values, which are `[heads, tokens, head width]`, at these places."""
        if layer not in self._layers:
            heads, _, width = new[0].shape
            self._layers[layer] = new[0].new_zeros(2, self.size, heads, width, dtype=self._dtype)
        for kept, each in zip(self._layers[layer], new, strict=True):
            kept.index_copy_(0, places, each.transpose(0, 1).to(self._dtype))

    def reader(self, holder: int, length: int) -> Read:
        start = self.start_of(holder)
        return lambda layer: self._layers[layer][:, start : start + length].transpose(1, 2).unbind()

    def copy(self, pairs: Iterable[tuple[int, int]]) -> None:
        sources = {new: old for old, new in pairs if old in self._segments}
        self._place({new: self._segments[old].length for new, old in sources.items()}, sources)

    def release(self, holders: Iterable[int]) -> None:
        for holder in holders:
            self._segments.pop(holder, None)

    def _place(self, lengths: dict[int, int], sources: Mapping[int, int]) -> None:
        """Gives these holders new segments, filled from their old ones or from their sources'."""
        size = self.size
        if self._end + sum(map(_with_headroom, lengths.values())) > size:
            lengths = {holder: each.length for holder, each in self._segments.items()} | lengths
            self._end = SCRATCH + 1
            packed = self._end + sum(map(_with_headroom, lengths.values()))
            needed = _with_slack(packed)
            # Past the limit, each growth would otherwise be by a few tokens, and cost the graphs.
            if (needed if size < self._most else packed) > size:
                size = max(min(2 * needed, self._most), needed)
        moves = []
        placed = {}
        for holder, length in lengths.items():
            if old := self._segments.get(sources.get(holder, holder)):
                moves.append((old.start, self._end, old.length))
            placed[holder] = _Segment(self._end, length, _with_headroom(length))
            self._end += placed[holder].capacity
        self._segments |= placed
        if moves or size != self.size:
            self._move(moves, size)

    def _move(self, moves: list[tuple[int, int, int]], size: int) -> None:
        """A layer at a time, so that it takes little memory beside the cache itself."""
        sources = self._places([(source, length) for source, _, length in moves])
        targets = self._places([(target, length) for _, target, length in moves])
        for layer in self._layers:
            moving = self._layers[layer].index_select(1, sources)
            if size != self.size:
                self._layers[layer] = moving.new_zeros(2, size, *moving.shape[2:])
            self._layers[layer].index_copy_(1, targets, moving)
            del moving
        if size != self.size:
            self.size = size
            torch.cuda.empty_cache()  # The old blocks are too small to be of use again.

    def _places(self, runs: list[tuple[int, int]]) -> torch.Tensor:
        """The place of each token of these runs, which are each a start and a length."""
        starts, lengths = np.array(runs, dtype=np.int64).reshape(-1, 2).T
        offsets = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return send(offsets + np.arange(len(offsets)), self._device)


def _with_headroom(length: int) -> int:
    return length + max(_LEAST_HEADROOM, length // 16)


def _with_slack(tokens: int) -> int:
    """Without some room at the end, the next segment to move would pack them all again."""
    return tokens * 33 // 32
