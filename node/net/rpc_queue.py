"""How a relay carries RPCs to an owner that it never dials.

The owner long-polls the relay for waiting RPCs, fetches each large one apart, and posts each reply
back. The relay keeps nothing: an RPC that is lost is simply made again. Both ends sign, so the
relay can delay but not alter.
"""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from node.errors import Busy, Unavailable
from node.net.progress import SMALL_SIZE, Moved, unheeded
from node.protocol.fields import Count, Name
from node.runtime.concurrency import Condition, loop_time

#: The longest that any request is held open.
POLL_SECONDS = 15.0
#: The longest that a relay keeps an RPC while none of it, or of its reply, moves.
RPC_SECONDS = 60.0
MAX_RPCS_AT_ONCE = 256
# An owner that is attached polls again at once; this allows for a line that is full.
_ABSENT_SECONDS = 20.0
# What an RPC takes in a list, beside its message.
_ENTRY_SIZE = 96

#: In place of a caller's subnet: the relay's own GET, for an owner that it cannot dial.
TUNNEL = "tunnel"
#: What a tunnelled answer opens with.
FOUND = b"+"
ABSENT = b"-"
BUSY = b"!"

#: Each RPC's number, its message or the size of one to fetch apart, and its caller's subnet.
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
    """The RPCs that wait at a relay for the owner. The server's budget bounds what is in here."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._rpcs: dict[int, _QueuedRpc] = {}
        self._uncollected: dict[int, _QueuedRpc] = {}
        self._unfetched: set[int] = set()
        self._changes = Condition()
        self._polls = 0
        self._last_heard = -math.inf
        self.carried = 0

    @property
    def attached(self) -> bool:
        return self._polls > 0 or loop_time() - self._last_heard < _ABSENT_SECONDS

    def __contains__(self, number: int) -> bool:
        return number in self._rpcs

    async def call(self, message: bytes, subnet: str = "", on_moved: Moved = unheeded) -> bytes:
        if not self.attached:
            raise Unavailable("the owner is not attached to this relay")
        number = next(self._numbers)
        future = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(RPC_SECONDS) as timeout:
                rpc = _QueuedRpc(message, subnet, future, timeout, on_moved)
                self._rpcs[number] = self._uncollected[number] = rpc
                self._changes.notify()
                reply = await rpc.reply
        except TimeoutError:
            raise Unavailable("the owner did not reply") from None
        finally:
            del self._rpcs[number]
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
        """Numbered RPCs, in a list that is small: a large one is only named by its size.

        An owner that attaches `anew` will not answer what it, or its last process, took before.
        """
        if anew:
            for number in self._rpcs.keys() - self._uncollected.keys():
                self.fail(number, "the owner has attached anew")
        self._polls += 1
        try:
            await self._changes.until(lambda: self._uncollected, POLL_SECONDS)
        finally:
            self._polls -= 1
            self._last_heard = loop_time()
        rpcs: QueuedRpcs = []
        room = SMALL_SIZE
        for number, rpc in list(itertools.islice(self._uncollected.items(), MAX_RPCS_AT_ONCE)):
            is_apart = len(rpc.message) + _ENTRY_SIZE > SMALL_SIZE
            size = _ENTRY_SIZE if is_apart else _ENTRY_SIZE + len(rpc.message)
            if size > room:
                continue
            room -= size
            del self._uncollected[number]
            if is_apart:
                self._unfetched.add(number)
                rpcs.append((number, len(rpc.message), rpc.subnet))
            else:
                rpcs.append((number, rpc.message, rpc.subnet))
        return rpcs

    def fetch(self, number: int) -> bytes | None:
        """A message that `collect` gave the size of. None if its caller has left."""
        self._unfetched.discard(number)
        rpc = self._rpcs.get(number)
        return rpc.message if rpc else None

    def moved(self, numbers: list[int]) -> None:
        """These RPCs or their replies are on the owner's line, and later ones wait their turn.

        An earlier one that is still unfetched may have been lost, so it is left to run out.
        """
        self._last_heard = now = loop_time()
        first = min(numbers, default=math.inf)
        later = [number for number in (*self._uncollected, *self._unfetched) if number > first]
        for number in numbers + later:
            rpc = self._rpcs.get(number)
            if rpc and not rpc.timeout.expired():
                rpc.timeout.reschedule(now + RPC_SECONDS)
                rpc.on_moved(0)

    def reply(self, number: int, message: bytes) -> None:
        rpc = self._rpcs.get(number)
        if rpc and not rpc.reply.done():
            rpc.reply.set_result(message)

    def fail(self, number: int, cause: str) -> None:
        rpc = self._rpcs.get(number)
        if rpc and not rpc.reply.done():
            rpc.reply.set_exception(Unavailable(cause))
