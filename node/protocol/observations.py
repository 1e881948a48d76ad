"""An episode's observations, and their bytes in a submission."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from node.errors import Refused
from node.protocol.episodes import MAX_TURNS


class Observation(NamedTuple):
    """Tokens that an environment put in `after` this many of the model's own."""

    after: int
    tokens: tuple[int, ...]


def turns_of(
    tokens: Sequence[int], observations: Sequence[Observation]
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...] | None]]:
    """Each reply with the observation that follows it, which for the last is None."""
    start = 0
    for after, observed in (*observations, (len(tokens), None)):
        yield tuple(tokens[start:after]), observed
        start = after


def interleaved(
    tokens: Sequence[int], observations: Sequence[Observation]
) -> tuple[list[int], list[int]]:
    """An episode as one sequence, and the place in it of each of the model's tokens."""
    sequence: list[int] = []
    places: list[int] = []
    for reply, observed in turns_of(tokens, observations):
        places += range(len(sequence), len(sequence) + len(reply))
        sequence += (*reply, *(observed or ()))
    return sequence, places


def pack_observations(observations: Sequence[Observation]) -> bytes:
    """For each, its place, its length and its tokens, as little-endian uint32."""
    numbers = [n for after, tokens in observations for n in (after, len(tokens), *tokens)]
    return struct.pack(f"<{len(numbers)}I", *numbers)


def unpack_observations(
    data: bytes, drawn: int, room: int, vocabulary: int
) -> tuple[Observation, ...]:
    """The observations of an episode with `drawn` tokens of the model's, and `room` for others."""
    if len(data) % 4 or len(data) // 4 > room + 2 * MAX_TURNS:
        raise Refused("bounds", f"{len(data)} bytes are not observations of up to {room} tokens")
    numbers = struct.unpack(f"<{len(data) // 4}I", data)
    start = 0
    found: list[Observation] = []
    while start < len(numbers):
        after = numbers[start]
        # One that is cut off before its length is refused below, for lack of this token.
        count = numbers[start + 1] if start + 1 < len(numbers) else 1
        tokens = numbers[start + 2 : start + 2 + count]
        start += 2 + count
        if not (found[-1].after if found else 0) < after < drawn or len(tokens) != count:
            raise Refused("bounds", "an observation does not lie between two of the model's turns")
        room -= count
        if room < 0 or max(tokens, default=0) >= vocabulary:
            raise Refused("bounds", "an observation is too long, or outside the vocabulary")
        found.append(Observation(after, tokens))
    return tuple(found)
