"""How a server takes in a request's body and sends an answer, for as long as they move."""

import asyncio
from collections.abc import AsyncIterable

from aiohttp import web

from node.errors import Refused
from node.net import progress
from node.net.budget import Reservation
from node.net.progress import Moved, has_unsent, unheeded, watching

#: The header of an answer that may open with `FILLER` bytes, which no message opens with.
FILLED = "Filler"
FILLER = b"\xc0"


class Bodies:
    """The bodies of one request and of its answer. `on_moved` is told of the bytes of both."""

    def __init__(self, request: web.Request, hold: Reservation) -> None:
        self.on_moved: Moved = unheeded
        self.response = web.StreamResponse()
        self._request = request
        self._hold = hold

    async def receive(self, limit: int) -> bytes:
        """Bytes count as they arrive, or a mere promise of them could take all the room."""
        promised = self._request.content_length or 0
        if promised > limit:
            raise Refused("oversized", f"a body of {promised} bytes; limit {limit}")
        self._hold.resize(promised)  # A slow sender learns now that there is no room.
        self._hold.resize(0)
        chunks: list[bytes] = []
        size = 0
        try:
            async with self._hold.moving(), watching(self._moved) as watch:
                async for chunk in self._request.content.iter_any():
                    chunks.append(chunk)
                    watch.moved(len(chunk))
                    size += len(chunk)
                    if size > limit:
                        raise Refused("oversized", f"a body of more than {limit} bytes")
                    self._hold.resize(size)
            return b"".join(chunks)
        finally:
            chunks.clear()  # A traceback would keep them, outside the budget.

    async def send(self, size: int, chunks: AsyncIterable[memoryview]) -> None:
        if not self.response.prepared:
            self.response.content_length = size
            await self.response.prepare(self._request)
        async with self._hold.moving(), watching(self._moved) as watch:
            await watch.send(chunks, self.response.write, self._request.transport)

    async def flush(self) -> None:
        """Wait until what was written has left. On a slow line that is minutes after `send`."""
        transport = self._request.transport
        if not has_unsent(transport):
            return
        async with self._hold.moving(), watching(self._moved) as watch:
            watch.follow(transport)
            pause = 0.002
            while has_unsent(transport):
                pause = min(1.1 * pause, 0.1)
                await asyncio.sleep(pause)

    async def fill(self, onward: asyncio.Event) -> None:
        """Tell a waiting caller, a byte at a time, that its RPC is moving beyond this relay."""
        while await onward.wait():
            onward.clear()
            if not self.response.prepared:
                self.response.headers[FILLED] = "1"
                await self.response.prepare(self._request)
            await self.response.write(FILLER)
            await asyncio.sleep(progress.TICK_SECONDS)

    def _moved(self, size: int) -> None:
        self._hold.moved(size)
        self.on_moved(size)
