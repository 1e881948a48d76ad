"""How a relay carries calls to an owner that it never dials.

The owner long-polls the relay for waiting calls, fetches each large one apart, and posts each reply
back. The relay keeps nothing: a call that is lost is simply made again. Both ends sign, so the
relay can delay but not alter.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from node.errors import Busy, Unavailable
from node.net.progress import SMALL_SIZE, Moved, unheeded
from node.protocol.fields import Count, Name
from node.runtime.concurrency import Condition

#: The longest that any request is held open.
POLL_SECONDS = 15.0
#: The longest that a relay keeps a call while none of it, or of its reply, moves.
CALL_SECONDS = 60.0
MAX_CALLS_AT_ONCE = 256
# An owner that is attached polls again at once; this allows for a line that is full.
_ABSENT_SECONDS = 20.0
# What a call takes in a list, beside its message.
_ENTRY_SIZE = 96

#: In place of a caller's subnet: the relay's own GET, for an owner that it cannot dial.
TUNNEL = "tunnel"
#: What a tunnelled answer opens with.
FOUND, ABSENT, BUSY = b"+", b"-", b"!"

#: Each call's number, its message or the size of one to fetch apart, and its caller's subnet.
QueuedRpcs = list[tuple[int, bytes | Count, Name]]
AnswerRpc = Callable[[bytes, str], Awaitable[bytes]]


@dataclass(frozen=True)
class _QueuedRpc:
    message: bytes
    subnet: str
    reply: asyncio.Future[bytes]
    timeout: asyncio.Timeout
    on_moved: Moved


class RpcQueue:
    """The server's budget bounds what is in here."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._calls: dict[int, _QueuedRpc] = {}
        self._uncollected: dict[int, _QueuedRpc] = {}
        self._unfetched: set[int] = set()
        self._changes = Condition()
        self._polls = 0
        self._last_heard = -math.inf
        self.carried = 0

    @property
    def attached(self) -> bool:
        return self._polls > 0 or time.monotonic() - self._last_heard < _ABSENT_SECONDS

    def __contains__(self, number: int) -> bool:
        return number in self._calls

    async def call(self, message: bytes, subnet: str = "", on_moved: Moved = unheeded) -> bytes:
        if not self.attached:
            raise Unavailable("the owner is not attached to this relay")
        number, future = next(self._numbers), asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(CALL_SECONDS) as timeout:
                call = _QueuedRpc(message, subnet, future, timeout, on_moved)
                self._calls[number] = self._uncollected[number] = call
                self._changes.notify()
                reply = await call.reply
        except TimeoutError:
            raise Unavailable("the owner did not reply") from None
        finally:
            del self._calls[number]
            self._uncollected.pop(number, None)
            self._unfetched.discard(number)
        self.carried += 1
        return reply

    async def tunnel(self, path: str, body: bytes | None, on_moved: Moved) -> bytes | None:
        """One of this relay's own requests to the owner."""
        if body is not None:
            return await self.call(body, "", on_moved) if path.split("?")[0] == "calls" else None
        answer = await self.call(path.encode(), TUNNEL, on_moved)
        if answer[:1] == BUSY:
            raise Busy(answer[1:400].decode(errors="replace"))
        return answer[1:] if answer[:1] == FOUND else None

    async def collect(self, anew: bool = False) -> QueuedRpcs:
        """Numbered calls, in a list that is small: a large one is only named by its size.

        An owner that attaches `anew` will not answer what it, or its last process, took before.
        """
        for number in self._calls.keys() - self._uncollected.keys() if anew else ():
            self.fail(number, "the owner has attached anew")
        self._polls += 1
        try:
            await self._changes.until(lambda: self._uncollected, POLL_SECONDS)
        finally:
            self._polls -= 1
            self._last_heard = time.monotonic()
        calls: QueuedRpcs = []
        room = SMALL_SIZE
        for number, call in list(itertools.islice(self._uncollected.items(), MAX_CALLS_AT_ONCE)):
            is_listed = len(call.message) + _ENTRY_SIZE > SMALL_SIZE
            size = _ENTRY_SIZE + (0 if is_listed else len(call.message))
            if size <= room:
                room -= size
                calls.append(
                    (number, len(call.message) if is_listed else call.message, call.subnet)
                )
                del self._uncollected[number]
                if is_listed:
                    self._unfetched.add(number)
        return calls

    def fetch(self, number: int) -> bytes | None:
        """A message that `collect` gave the size of. None if its caller has left."""
        self._unfetched.discard(number)
        return call.message if (call := self._calls.get(number)) else None

    def moved(self, numbers: list[int]) -> None:
        """These calls or their replies are on the owner's line, and later ones wait their turn.

        An earlier one that is still unfetched may have been lost, so it is left to run out.
        """
        self._last_heard = now = time.monotonic()
        first = min(numbers, default=math.inf)
        later = [number for number in (*self._uncollected, *self._unfetched) if number > first]
        for number in numbers + later:
            call = self._calls.get(number)
            if call and not call.timeout.expired():
                call.timeout.reschedule(now + CALL_SECONDS)
                call.on_moved(0)

    def reply(self, number: int, message: bytes) -> None:
        call = self._calls.get(number)
        if call and not call.reply.done():
            call.reply.set_result(message)

    def fail(self, number: int, cause: str) -> None:
        call = self._calls.get(number)
        if call and not call.reply.done():
            call.reply.set_exception(Unavailable(cause))
