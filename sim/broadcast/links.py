"""An uplink that its open transfers share equally."""

import asyncio
import heapq
import itertools

from node.errors import Unavailable
from node.runtime.concurrency import loop_time


class Uplink:
    """One host's uplink, of `rate` bytes a second.

    Open transfers all advance alike, so one count of bytes serves for them all.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.sent = 0.0
        self._sent_to_each = 0.0
        self._counted_at = 0.0
        # A heap of transfers, by the count at which each ends.
        self._open: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def send(self, size: int) -> None:
        self._advance()
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        transfer = (self._sent_to_each + size, next(self._order), done)
        heapq.heappush(self._open, transfer)
        self._plan()
        try:
            await done
        except asyncio.CancelledError:
            if transfer in self._open:
                self._advance()
                self._open.remove(transfer)
                heapq.heapify(self._open)
                self._plan()
            raise

    def cut(self) -> None:
        """End every open transfer with `Unavailable`."""
        self._advance()
        for _, _, done in self._open:
            if not done.done():
                done.set_exception(Unavailable("the connection broke"))
        self._open.clear()
        self._plan()

    def _advance(self) -> None:
        now = loop_time()
        if self._open:
            sent = (now - self._counted_at) * self.rate
            self.sent += sent
            self._sent_to_each += sent / len(self._open)
        self._counted_at = now

    def _plan(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._open:
            left = max(0.0, self._open[0][0] - self._sent_to_each)
            seconds = left * len(self._open) / self.rate
            self._timer = asyncio.get_running_loop().call_later(seconds, self._finish_first)

    def _finish_first(self) -> None:
        self._advance()
        _, _, done = heapq.heappop(self._open)
        if not done.done():
            done.set_result(None)
        self._plan()
