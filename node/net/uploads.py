"""What a node gives of its uplink, and to whom."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from node.errors import Busy
from node.protocol.fields import KiB, MiB
from node.runtime.concurrency import loop_time

# Pieces on their way out are held in memory.
MAX_OPEN_SIZE = 128 * MiB
# Under a cap, take on no more than can be sent in this time, or peers would give up waiting.
_MAX_OPEN_SECONDS = 8.0
_MAX_OPEN_A_KEY = 4
_MAX_OPEN_AN_ADDRESS = 32
# The share of a cap that may go ahead of the queue, so that a flood of it cannot starve the rest.
_AHEAD_SHARE = 0.5


class Uploads:
    """A node's uplink. `rate` caps the bytes a second of everything large that it sends."""

    def __init__(self, rate: float | None) -> None:
        self.sent = 0
        # Through TLS, 1 MiB writes are several times faster than aiohttp's file response.
        self._chunk_size = 1 * MiB if rate is None else int(min(1 * MiB, max(4 * KiB, rate / 20)))
        self._rate = rate
        self._room = min(MAX_OPEN_SIZE, (rate or MAX_OPEN_SIZE) * _MAX_OPEN_SECONDS)
        self._free_at = 0.0
        self._ahead_free_at = 0.0
        self._last_closed = -math.inf
        self._open_size = 0
        self._open: Counter[str] = Counter()

    async def paced(self, data: bytes, ahead: bool = False) -> AsyncIterator[memoryview]:
        """The data in chunks, each when its turn has come. What goes `ahead` delays the rest."""
        for offset in range(0, len(data), self._chunk_size):
            chunk = memoryview(data)[offset : offset + self._chunk_size]
            if self._rate is not None:
                now = loop_time()
                start = max(now, self._free_at)
                self._free_at = start + len(chunk) / self._rate
                if ahead and self._ahead_free_at < start:
                    start = max(now, self._ahead_free_at)
                    self._ahead_free_at = start + len(chunk) / (_AHEAD_SHARE * self._rate)
                await asyncio.sleep(start - now)
            self.sent += len(chunk)
            yield chunk

    @contextmanager
    def slot(self, key: str, address: str, size: int) -> Iterator[None]:
        if self._open[key] >= _MAX_OPEN_A_KEY or self._open[address] >= _MAX_OPEN_AN_ADDRESS:
            raise Busy("too many of your requests are open")
        if self._open_size and self._open_size + size > self._room:
            raise Busy("the uplink is full")
        self._open_size += size
        self._open[key] += 1
        self._open[address] += 1
        try:
            yield
        finally:
            self._open_size -= size
            for holder in (key, address):
                self._open[holder] -= 1
                if not self._open[holder]:
                    del self._open[holder]
            self._last_closed = loop_time()

    async def until_quiet(self, quiet: float, longest: float) -> None:
        """Before leaving: wait until nobody has taken a piece for `quiet` seconds."""
        deadline = loop_time() + longest
        while (now := loop_time()) < deadline:
            if not self._open and now - self._last_closed >= quiet:
                return
            await asyncio.sleep(0.05)
