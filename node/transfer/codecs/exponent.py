"""The delta codec: which weights changed, and by how much, given each old weight's exponent.

An update moves every weight by about the same amount, so the small ones change often and by many
steps, and the large ones seldom and by one. The receiver has the old exponent already, so each
exponent gets its own two runs: how many of its weights to skip before the next change, and the
zigzag difference of the bit patterns, less one. One pass with a counter for each exponent makes
them, with no sort and no branch. Only bit patterns are touched, so NaNs and signed zeros survive.

Most weights are large and hardly ever change, and counting them would take most of the time. So
the exponents from some threshold up share one context, whose skips count every weight.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from node.errors import Refused
from node.protocol.fields import Bytes
from node.protocol.manifest import Dtype
from node.transfer.codecs import entropy
from node.transfer.codecs.entropy import Ints, Values
from node.transfer.codecs.jit import kernel

# The type of a bit pattern, and the shift and mask that leave its exponent.
_FORMATS: dict[Dtype, tuple[str, int, int]] = {
    "BF16": ("<u2", 7, 0xFF),
    "F16": ("<u2", 10, 0x1F),
    "F32": ("<u4", 23, 0xFF),
    "U8": ("<u1", 0, 0),
}
# The share of the changes that may fall in the shared context, where each costs a bit or so more.
_SHARED = 0.2

_Patterns = NDArray[Any]
_Flags = NDArray[np.uint64]  # A bit for each weight.


def encode(old: bytes, new: bytes, dtype: Dtype) -> bytes:
    """The threshold as one byte, then the runs.

    The first run has the number of changes in each context, and the number of weights with each
    exponent below the threshold. Every context's skips follow, and then their differences.
    """
    pattern, shift, mask = _FORMATS[dtype]
    before, after = np.frombuffer(old, pattern), np.frombuffer(new, pattern)
    flags = _pack(before != after)
    changed, counts = _list_changes(before, flags, _count(flags), shift, mask)
    threshold = int(np.searchsorted(counts.cumsum(), (1 - _SHARED) * len(changed)))
    threshold = min(mask, threshold + 1) if len(changed) else 0
    small = _small(before, shift, mask, threshold)
    values = _make_runs(before, after, changed, small, shift, mask, counts, threshold)
    header = 2 * threshold + 1
    ends = np.concatenate(([header], header + _run_ends(values[: threshold + 1])))
    return bytes([threshold]) + entropy.encode(values, ends)


def decode(patch: bytes, old: Bytes, dtype: Dtype) -> Bytes:
    pattern, shift, mask = _FORMATS[dtype]
    if not patch or patch[0] > mask or len(old) % np.dtype(pattern).itemsize:
        raise Refused("bad-patch", "the patch does not fit its source")
    threshold = patch[0]
    decoder = entropy.EntropyDecoder(patch[1:])
    result = bytearray(old)
    weights = np.frombuffer(result, pattern)
    header = decoder.read(np.array([2 * threshold + 1]))
    ends = _run_ends(header[: threshold + 1])
    if ends[-1] > 2 * len(weights):
        raise Refused("oversized", "the patch has more changes than its shard has weights")
    values = decoder.read(ends)
    small = _small(weights, shift, mask, threshold)
    sizes = header[threshold + 1 :]
    fits = decoder.is_done and sizes.sum(dtype=np.int64) == _count(small)
    if not fits or not _apply_runs(weights, small, shift, mask, sizes, values, ends):
        raise Refused("bad-patch", "the patch is damaged, or was made for another source")
    return result


def _run_ends(changes: Values) -> Ints:
    return np.cumsum(np.concatenate((changes, changes)), dtype=np.int64)


def _small(weights: _Patterns, shift: int, mask: int, threshold: int) -> _Flags:
    bits = weights.dtype.type  # In the weights' own width, the comparison vectorises best.
    return _pack(_below(weights, bits(mask << shift), bits(threshold << shift)))


def _pack(flags: NDArray[np.bool_]) -> _Flags:
    words = np.zeros(len(flags) // 64 + 1, "<u8")
    words.view(np.uint8)[: (len(flags) + 7) // 8] = np.packbits(flags, bitorder="little")
    return words


def _count(flags: _Flags) -> int:
    return int(np.bitwise_count(flags).sum())


@kernel
def _below(weights: _Patterns, mask: int, limit: int) -> NDArray[np.bool_]:
    return weights & mask < limit


@kernel
def _next(index: int, word: np.uint64) -> tuple[np.uint64, np.uint64]:
    """The place of the lowest flag in this word of flags, and the word without it."""
    bit: np.uint64 = trailing_zeros(word)  # type: ignore[call-arg]
    return np.uint64(64 * index) + bit, word & (word - np.uint64(1))


@kernel
def _list_changes(
    old: _Patterns, flags: _Flags, total: int, shift: int, mask: int
) -> tuple[Values, Ints]:
    """The flagged places, and how many of them have each exponent."""
    places, counts, found = np.empty(total, np.uint32), np.zeros(256, np.int64), np.uint64(0)
    for index, word in enumerate(flags):
        while word:
            place, word = _next(index, word)
            places[found] = place
            found += np.uint64(1)
            counts[np.uint64(old[place] >> shift & mask)] += 1
    return places, counts


@kernel
def _make_runs(
    old: _Patterns,
    new: _Patterns,
    changed: Values,
    small: _Flags,
    shift: int,
    mask: int,
    counts: Ints,
    threshold: int,
) -> Values:
    # The rank of each changed small weight among those of its exponent. Every rank is written,
    # and the next overwrites it unless the weight has changed.
    sizes, ranks = np.zeros(256, np.uint32), np.empty(len(changed) + 1, np.uint32)
    found = np.uint64(0)
    for index, word in enumerate(small):
        while word:
            at, word = _next(index, word)
            exponent = np.uint64(old[at] >> shift & mask)
            ranks[found] = size = sizes[exponent]
            sizes[exponent] = size + np.uint32(1)
            found += np.uint64(old[at] != new[at])

    values = np.zeros(2 * threshold + 1 + 2 * len(changed), np.uint32)
    values[threshold] = counts[threshold:].sum()
    cursors, reached = np.full(threshold + 1, 2 * threshold + 1), np.zeros(threshold + 1, np.int64)
    for each in range(threshold):
        values[each], values[threshold + 1 + each] = counts[each], sizes[each]
        cursors[each + 1] = cursors[each] + values[each]

    found, unused = np.uint64(0), 64 - 8 * old.itemsize
    for place in changed:
        context = np.uint64(min(old[place] >> shift & mask, threshold))
        rank = ranks[found] if context < threshold else place
        found += np.uint64(context < threshold)
        difference = (np.int64(new[place]) - np.int64(old[place])) << unused >> unused
        cursor = cursors[context]
        values[np.uint64(cursor)] = rank - reached[context]
        values[np.uint64(cursor + len(changed))] = (difference << 1 ^ difference >> 63) - 1
        cursors[context], reached[context] = cursor + 1, rank + 1
    return values


@kernel
def _apply_runs(
    weights: _Patterns,
    small: _Flags,
    shift: int,
    mask: int,
    sizes: Values,
    values: Values,
    ends: Ints,
) -> bool:
    """Change `weights` in place. Returns whether the runs fitted them."""
    threshold, total = len(sizes), ends[len(sizes)]
    # A difference for every small weight, mostly zero, in order of exponent.
    differences = np.zeros(np.int64(sizes.sum()), weights.dtype)
    last = np.uint32(len(differences) - 1)
    cursors, start = np.zeros(256, np.uint32), 0
    for context in range(threshold):
        cursors[context], end = start, start + sizes[context]
        if not _add(
            differences[start:end],
            values,
            ends[context - 1] if context else 0,
            ends[context],
            total,
        ):
            return False
        start = end
    for index, word in enumerate(small):
        while word:
            at, word = _next(index, word)
            weight = weights[at]
            exponent = np.uint64(weight >> shift & mask)
            cursor = cursors[exponent]
            cursors[exponent] = cursor + np.uint32(1)
            weights[at] = weight + differences[min(cursor, last)]
    return _add(weights, values, ends[threshold - 1] if threshold else 0, total, total)


@kernel
def _add(target: _Patterns, values: Values, first: int, end: int, total: int) -> bool:
    """Add the changes numbered `first` to `end`. Returns whether they lay inside `target`."""
    place = 0
    for change in range(first, end):
        place += values[np.uint64(change)]
        if place >= len(target):
            return False
        zigzag = np.int64(values[np.uint64(change + total)]) + 1
        target[np.uint64(place)] += zigzag >> 1 ^ -(zigzag & 1)
        place += 1
    return True
