"""A hedged request: ask one peer, ask more when it is overdue, and take what comes first.

It has three policies: `hedged_rpc.py`, `head_follower.py` and `node/transfer/blobs.py`.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from node.net.peers import Peer
from node.runtime.concurrency import Condition, loop_time, task_group


@dataclass(eq=False)
class Attempt:
    """The request at one peer. No other is asked before it is `due`, which may be put off."""

    peer: Peer
    started: float
    due: float


A = TypeVar("A", bound=Attempt)


class HedgedRequest(ABC, Generic[A]):
    """The attempts of one request. A subclass is the policy: whom to ask, and when it is over.

    Between decisions it sleeps until a deadline, the end of an attempt, or a change of `watched`.
    """

    def __init__(self, *watched: Condition) -> None:
        #: The attempts that are under way, by their peer's key, the oldest first.
        self.open: dict[str, A] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._watched = watched
        self._news = Condition()

    @abstractmethod
    def choose(self, now: float) -> list[A]:
        """The attempts to add, now that every open one is overdue. At first none is open."""

    @abstractmethod
    async def ask(self, attempt: A) -> None:
        """Make the attempt, and note what came of it."""

    @abstractmethod
    def is_over(self) -> bool:
        """Whether there is a result, or no more hope of one."""

    def due(self, attempt: A) -> float:
        return attempt.due

    def next_choice_at(self, now: float) -> float:
        """When `choose` may have something to add through the mere passing of time."""
        return math.inf

    async def conclude(self) -> None:
        """Judge the peers once it is over, while the attempts that lost are still open."""

    async def hedge(self) -> None:
        """Run the request until it is over, and then end the attempts that are left."""
        async with task_group() as group:
            watchers = [group.create_task(self._watch(each, each.count)) for each in self._watched]
            while not self.is_over():
                now = loop_time()
                if self._all_due_at() <= now:
                    for attempt in self.choose(now):
                        self.open[attempt.peer.key] = attempt
                        self._tasks[attempt.peer.key] = group.create_task(self._try(attempt))
                await self._news.next(self._seconds_to_sleep(now))
            await self.conclude()
            for task in (*watchers, *self._tasks.values()):
                task.cancel()

    def give_up(self, attempt: A) -> None:
        del self.open[attempt.peer.key]
        self._tasks.pop(attempt.peer.key).cancel()

    async def wait_for(self, attempt: A, seconds: float) -> None:
        await self._news.until(lambda: attempt not in self.open.values(), seconds)

    def _all_due_at(self) -> float:
        return max(map(self.due, self.open.values()), default=-math.inf)

    def _seconds_to_sleep(self, now: float) -> float | None:
        deadline = self._all_due_at()
        if deadline <= now:
            deadline = self.next_choice_at(now)
        return None if deadline == math.inf else deadline - now

    async def _try(self, attempt: A) -> None:
        await self.ask(attempt)
        if self.open.get(attempt.peer.key) is attempt:
            del self.open[attempt.peer.key]
            del self._tasks[attempt.peer.key]
        self._news.notify()

    async def _watch(self, changes: Condition, seen: int) -> None:
        while await changes.next(None, after=seen):
            seen = changes.count
            self._news.notify()
