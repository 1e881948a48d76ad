"""Which tasks are held out, decided on a stream."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Generic, TypeVar

from node.protocol.fields import encode
from node.protocol.tasks import Task
from trainer.tasks.problem import Problem

T = TypeVar("T")


class HeldOutSplit(Generic[T]):
    """Holds out the prompts with the highest hashes, so a repeated one is never on both sides.

    Where episodes have too few rows to spare one, it is their seeds that tell them apart. The first
    rows are then used again and again, with other seeds than in training.

    Where a chat template `is_dated`, the tokens change from day to day, so the texts are hashed.
    """

    def __init__(self, count: int, seed: int, is_dated: bool) -> None:
        self._is_dated = is_dated
        self._count = count
        self._seed = seed.to_bytes(8)
        self._seen = 0
        self._ranks: list[bytes] = []
        self._held: dict[bytes, list[tuple[T, Task]]] = {}
        self._first: list[tuple[T, Task]] = []

    def offer(self, label: T, problem: Problem, task: Task) -> Iterator[tuple[T, Task]]:
        """Yields what is now known to be for training."""
        row = task.episode.row.encode() if task.episode else b""
        texts = (problem.history, problem.question, problem.opening)
        prompt = encode(texts if self._is_dated else task.prompt)
        rank = hashlib.sha256(self._seed + prompt + row).digest()
        if task.episode and len(self._first) < self._count:
            self._first.append((label, task))
        if rank not in self._held:
            self._seen += 1
            heapq.heappush(self._ranks, rank)
        self._held.setdefault(rank, []).append((label, task))
        return self._release(self._count)

    def trim(self) -> Iterator[tuple[T, Task]]:
        return self._release(self._seen // 5)

    def held_out(self) -> list[tuple[T, Task]]:
        held = [self._held[rank][0] for rank in sorted(self._ranks)]
        return held or [*islice(cycle(self._first), self._count)]

    def _release(self, count: int) -> Iterator[tuple[T, Task]]:
        while len(self._ranks) > count:
            yield from self._held.pop(heapq.heappop(self._ranks))


def held_out_of(
    tasks: Iterable[tuple[Problem, Task]], count: int, seed: int, is_dated: bool
) -> list[Problem]:
    split = HeldOutSplit[Problem](count, seed, is_dated)
    for problem, task in tasks:
        list(split.offer(problem, problem, task))
    list(split.trim())
    return [problem for problem, _ in split.held_out()]
