"""The tasks of each step, in a run that goes through them by epochs."""

import hashlib
from typing import Annotated

from msgspec import Meta

from node.protocol.fields import Count, Fields

_ROUNDS = 4


class Epochs(Fields, frozen=True):
    """Each step has the next `batch` tasks. Those that fill no last batch sit that epoch out.

    With a `seed`, every epoch has another order. Without, each has the order of the rows.
    """

    batch: Annotated[int, Meta(ge=1, le=1 << 30)]
    seed: Count | None = None

    def steps_in_one(self, tasks: int) -> int:
        return max(1, tasks // self.batch)

    def task(self, tasks: int, step: int, place: int) -> int:
        """The number of the task at this place in a step's batch."""
        epoch, earlier = divmod(step, self.steps_in_one(tasks))
        number = (earlier * self.batch + place) % tasks
        return number if self.seed is None else _shuffled(number, tasks, f"{self.seed} {epoch}")


def _shuffled(number: int, count: int, key: str) -> int:
    """A permutation of `range(count)` that needs no table: a Feistel network, by cycle walking."""
    half = (count.bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = number >> half, number & mask
        for each in range(_ROUNDS):
            mixed = hashlib.sha256(f"{key} {each} {right}".encode()).digest()
            left, right = right, left ^ (int.from_bytes(mixed[:8]) & mask)
        number = left << half | right
        if number < count:
            return number
