"""An entropy coder for runs of uint32, each run with a table of its own: static rANS.

A value is one of 64 symbols (0 to 3 exactly, then two to an octave) and some raw low bits. A table
gives each symbol a 4-bit level, so that it costs a dozen bytes. Tables and raw bits go in one
stream, and the symbols of all runs in another. `docs/protocol.md` has the layout.
"""

import numpy as np
from numpy.typing import NDArray

from node.errors import Refused
from node.transfer.codecs.jit import kernel

Values = NDArray[np.uint32]
Ints = NDArray[np.int64]
Words = NDArray[np.uint16]

_SYMBOLS = 64
_PRECISION = 11
_TOTAL = 1 << _PRECISION
# Each state stays in [2 ** 16, 2 ** 32), and starts and ends here. Four take turns, so that the
# processor can work on four symbols at once.
_REST = 1 << 16
# The weight of each level. Steps of 1.6 lose about a hundredth of a bit a symbol.
_WEIGHTS = np.array([0, 1, 3, 6, 10, 16, 26, 42, 67, 107, 171, 274, 439, 703, 1125, 1800])
_RAW_BITS = np.array([max(0, symbol // 2 - 1) for symbol in range(_SYMBOLS)])
_FIRST = np.array([s if s < 4 else (2 + s % 2) << (s // 2 - 1) for s in range(_SYMBOLS)])
_SYMBOL_OF = (np.searchsorted(_FIRST, np.arange(4096), "right") - 1).astype(np.uint8)


def encode(values: Values, ends: Ints) -> bytes:
    """The runs that end at `ends`: the first stream's length as uint32, and both streams."""
    bits = np.empty(len(values) + 16 * len(ends), "<u4")
    words = np.empty(len(values) + 8, "<u2")
    used, first = _encode(values, ends, bits, words)
    stream = bits.view(np.uint8)[: (used + 7) // 8]
    return b"".join((len(stream).to_bytes(4, "little"), stream.data, words[first:].data))


class EntropyDecoder:
    """Reads runs in order. Their lengths are the caller's to know, and to bound."""

    def __init__(self, data: bytes) -> None:
        size = int.from_bytes(data[:4], "little")
        rest = len(data) - 4 - size
        if rest < 16 or rest % 2:
            raise Refused("bad-patch", "the patch is cut short")
        self._bits = np.frombuffer(data[4 : 4 + size] + bytes(8 + -size % 4), "<u4")
        self._words = np.frombuffer(data[4 + size :], "<u2")
        self._reader = np.array([0, 8, *self._words[:8].view("<u4").tolist()])

    def read(self, ends: Ints) -> Values:
        values = np.empty(ends[-1], np.uint32)
        _decode(self._bits, self._words, self._reader, values, ends)
        return values

    @property
    def is_done(self) -> bool:
        return list(self._reader[1:]) == [len(self._words), *[_REST] * 4]


@kernel
def _frequencies(levels: Ints, frequency: Ints, start: Ints) -> None:
    """Scale the levels' weights to `_TOTAL`. Every symbol with a level gets at least 1."""
    weight = top = 0
    for symbol in range(_SYMBOLS):
        weight += _WEIGHTS[levels[symbol]]
        if levels[symbol] > levels[top]:
            top = symbol
    spare = _TOTAL
    for symbol in range(_SYMBOLS):
        share = _WEIGHTS[levels[symbol]] * (_TOTAL - _SYMBOLS) // max(1, weight)
        frequency[symbol] = share + (levels[symbol] > 0)
        spare -= frequency[symbol]
    frequency[top] += spare
    for symbol in range(1, _SYMBOLS):
        start[symbol] = start[symbol - 1] + frequency[symbol - 1]


@kernel
def _put(bits: Values, position: int, value: int, count: int) -> int:
    """Write at most 30 bits, low ones first. Whatever lies above `position` is overwritten."""
    word, used = np.uint64(position >> 5), position & 31
    joined = (np.int64(bits[word]) & ((1 << used) - 1)) | (value << used)
    bits[word], bits[word + np.uint64(1)] = joined, joined >> 32
    return position + count


@kernel
def _get(bits: Values, position: int, count: int) -> int:
    """Read a number. `bits` ends in two words of padding, which is all that is read past it."""
    word = np.uint64(min(position >> 5, len(bits) - 2))
    joined = np.int64(bits[word]) | (np.int64(bits[word + np.uint64(1)]) << 32)
    return (joined >> (position & 31)) & ((1 << count) - 1)  # type: ignore[return-value]


@kernel
def _encode(values: Values, ends: Ints, bits: Values, words: Words) -> tuple[int, int]:
    """Code the runs that end at `ends`. Returns the bits used, and the first word used.

    `bits` needs room for a word a value and 16 a run, and `words` for one a value and 8 more.
    """
    symbols = np.empty(len(values), np.uint8)
    levels = np.zeros((len(ends), _SYMBOLS), np.int64)
    position = 0
    for run in range(len(ends)):
        first, end = np.uint64(ends[run - 1] if run else 0), np.uint64(ends[run])
        if first == end:
            continue
        level = levels[run]
        for index in range(first, end):
            value, symbol = np.int64(values[index]), 0
            while value >= 4096:
                value, symbol = value >> 8, symbol + 16
            symbols[index] = symbol + _SYMBOL_OF[np.uint64(value)]
            level[symbols[index]] += 1

        most, lowest, highest = 0, _SYMBOLS, 0
        for symbol in range(_SYMBOLS):
            if level[symbol]:
                most, lowest, highest = max(most, level[symbol]), min(lowest, symbol), symbol
        position = _put(bits, position, lowest | highest << 6, 12)
        for symbol in range(lowest, highest + 1):
            if level[symbol]:
                wanted, chosen = level[symbol] * _WEIGHTS[15] / most, 1
                while chosen < 15 and wanted * wanted > _WEIGHTS[chosen] * _WEIGHTS[chosen + 1]:
                    chosen += 1
                level[symbol] = chosen
            position = _put(bits, position, level[symbol], 4)
        if highest >= 4:
            for index in range(first, end):
                low = values[index] - _FIRST[symbols[index]]
                position = _put(bits, position, low, _RAW_BITS[symbols[index]])

    # rANS is last in, first out.
    frequency, start = np.zeros(_SYMBOLS, np.int64), np.zeros(_SYMBOLS, np.int64)
    state = second = third = fourth = _REST
    cursor = len(words) - 1
    for run in range(len(ends) - 1, -1, -1):
        begin = ends[run - 1] if run else 0
        if begin < ends[run]:
            _frequencies(levels[run], frequency, start)
        for place in range(ends[run] - 1, begin - 1, -1):
            own = symbols[np.uint64(place)]
            full = int(state >= frequency[own] << (32 - _PRECISION))
            words[np.uint64(cursor)] = state
            cursor -= full
            state >>= 16 * full
            quotient = int(np.uint32(state) // np.uint32(frequency[own]))
            state += start[own] + quotient * (_TOTAL - frequency[own])
            state, second, third, fourth = second, third, fourth, state
    for each in (state, second, third, fourth):
        words[cursor], words[cursor - 1] = each >> 16, each
        cursor -= 2
    return position, cursor + 1


@kernel
def _decode(bits: Values, words: Words, reader: Ints, values: Values, ends: Ints) -> None:
    """Fill the runs that end at `ends`. `reader` is (bit position, word position, four states).

    Any input is safe, provided that `words` is not empty and that `ends` rises within `values`.
    """
    position, cursor, state, second, third, fourth = reader
    levels = np.zeros(_SYMBOLS, np.int64)
    frequency, start = np.zeros(_SYMBOLS, np.int64), np.zeros(_SYMBOLS, np.int64)
    symbol_at = np.empty(_TOTAL, np.uint8)
    for run in range(len(ends)):
        first, end = np.uint64(ends[run - 1] if run else 0), np.uint64(ends[run])
        if first == end:
            continue
        lowest, highest = _get(bits, position, 6), _get(bits, position + 6, 6)
        position += 12
        for symbol in range(_SYMBOLS):
            levels[symbol] = 0
            if lowest <= symbol <= highest:
                levels[symbol] = _get(bits, position, 4)
                position += 4
        _frequencies(levels, frequency, start)
        for symbol in range(_SYMBOLS):
            for slot in range(
                np.uint64(start[symbol]), np.uint64(start[symbol] + frequency[symbol])
            ):
                symbol_at[slot] = symbol

        for index in range(first, end):
            slot = state & (_TOTAL - 1)
            own = symbol_at[np.uint64(slot)]
            state = frequency[own] * (state >> _PRECISION) + slot - start[own]
            short = np.int64(state < _REST)
            word = words[np.uint64(min(cursor, len(words) - 1))]
            state = (state << 16 * short) | (word & -short)
            cursor += short
            state, second, third, fourth = second, third, fourth, state
            values[index] = own
        if highest >= 4:
            for index in range(first, end):
                own = values[index]
                values[index] = _FIRST[own] + _get(bits, position, _RAW_BITS[own])
                position += _RAW_BITS[own]
    reader[:] = position, cursor, state, second, third, fourth
