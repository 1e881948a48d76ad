"""How a relay carries calls to an owner that it never dials.

The owner long-polls the relay for waiting calls and posts each reply back. The relay keeps nothing:
a call that is lost is simply made again. Both ends sign, so the relay can delay but not alter.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from node.errors import Busy, Unavailable
from node.protocol.fields import MiB, Name
from node.protocol.pool import MAX_PARCEL_SIZE
from node.runtime.concurrency import Changes

#: The longest that any request is held open.
POLL_SECONDS = 15.0
CALL_SECONDS = 60.0
MAX_CALLS_AT_ONCE = 256
_MAX_WAITING_CALLS = 4096
_MAX_WAITING_SIZE = 256 * MiB
# An owner that is attached polls again at once; this allows for a slow link.
_ABSENT_SECONDS = 5.0

#: In place of a caller's subnet: the relay's own GET, for an owner that it cannot dial.
TUNNEL = "tunnel"
#: What a tunnelled answer opens with.
FOUND, ABSENT, BUSY = b"+", b"-", b"!"

#: Each call's number, its parcel, and its caller's subnet.
Calls = list[tuple[int, bytes, Name]]
Answer = Callable[[bytes, str], Awaitable[bytes]]


class CallQueue:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._uncollected: dict[int, tuple[bytes, str]] = {}
        self._replies: dict[int, asyncio.Future[bytes]] = {}
        self._size = 0
        self._changes = Changes()
        self._polls = 0
        self._last_poll = -_ABSENT_SECONDS
        self.carried = 0

    @property
    def attached(self) -> bool:
        return self._polls > 0 or time.monotonic() - self._last_poll < _ABSENT_SECONDS

    async def call(self, parcel: bytes, subnet: str = "") -> bytes:
        if not self.attached:
            raise Unavailable("the owner is not attached to this relay")
        if len(self._replies) >= _MAX_WAITING_CALLS or self._size + len(parcel) > _MAX_WAITING_SIZE:
            raise Unavailable("this relay is full")
        number = next(self._numbers)
        self._uncollected[number] = parcel, subnet
        self._replies[number] = asyncio.get_running_loop().create_future()
        self._size += len(parcel)
        self._changes.notify()
        try:
            async with asyncio.timeout(CALL_SECONDS):
                reply = await self._replies[number]
        except TimeoutError:
            raise Unavailable("the owner did not reply") from None
        finally:
            self._uncollected.pop(number, None)
            del self._replies[number]
            self._size -= len(parcel)
        self.carried += 1
        return reply

    async def tunnel(self, path: str, body: bytes | None) -> bytes | None:
        """One of this relay's own requests to the owner."""
        if body is not None:
            return await self.call(body) if path == "calls" else None
        answer = await self.call(path.encode(), TUNNEL)
        if answer[:1] == BUSY:
            raise Busy(answer[1:400].decode(errors="replace"))
        return answer[1:] if answer[:1] == FOUND else None

    async def collect(self, anew: bool = False) -> Calls:
        """Numbered calls, together no larger than one parcel may be.

        An owner that attaches `anew` will not answer what it, or its last process, took before.
        """
        for number, reply in self._replies.items():
            if anew and number not in self._uncollected and not reply.done():
                reply.set_exception(Unavailable("the owner has attached anew"))
        self._polls += 1
        try:
            await self._changes.until(lambda: self._uncollected, POLL_SECONDS)
        finally:
            self._polls -= 1
            self._last_poll = time.monotonic()
        calls, size = [], 0
        for number in list(itertools.islice(self._uncollected, MAX_CALLS_AT_ONCE)):
            if (size := size + len(self._uncollected[number][0])) > MAX_PARCEL_SIZE:
                break
            calls.append((number, *self._uncollected.pop(number)))
        return calls

    def reply(self, number: int, parcel: bytes) -> None:
        if (waiting := self._replies.get(number)) and not waiting.done():
            waiting.set_result(parcel)
