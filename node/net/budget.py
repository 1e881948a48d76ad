"""The memory that other people's RPCs may take: arriving, held, handled or on their way back.

Small RPCs have a room of their own, so large ones never keep them out. A key or an address may
hold only a share of what is still free, so there is room for a newcomer however many press in.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from node.errors import Busy
from node.net import progress
from node.protocol.fields import KiB, MiB
from node.runtime.concurrency import loop_time

SMALL_ROOM = 32 * MiB
LARGE_ROOM = 224 * MiB
# A relay that is full of RPCs must still take the owner's replies, which empty it.
_OWNERS_EXTRA = 0.25
_KEY_SHARE = 0.5
_ADDRESS_SHARE = 1.0
# Even an empty RPC has a task and a future, so this bounds their number.
_LEAST_SIZE = 4 * KiB


class _Room:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._by_holder: Counter[str] = Counter()

    def fits(self, size: int, shares: dict[str, float]) -> bool:
        free = self.capacity - self.used - size
        if not shares:
            return free + _OWNERS_EXTRA * self.capacity >= 0
        return all(self._by_holder[holder] <= share * free for holder, share in shares.items())

    def add(self, size: int, shares: dict[str, float]) -> None:
        self.used += size
        for holder in shares:
            self._by_holder[holder] += size
            if not self._by_holder[holder]:
                del self._by_holder[holder]


class _Transfer(NamedTuple):
    pace: progress.Pace
    timeout: asyncio.Timeout


class Reservation:
    """One RPC's part of the budget."""

    def __init__(
        self, small: _Room, large: _Room, moving: set["Reservation"], shares: dict[str, float]
    ) -> None:
        self._small = small
        self._large = large
        self._moving = moving
        self._shares = shares
        self._room = small
        self._size = 0
        self._transfer: _Transfer | None = None

    def resize(self, size: int) -> None:
        if not self.try_resize(size):
            raise Busy("this node holds too much at once")

    def try_resize(self, size: int) -> bool:
        """False, and then it holds nothing, if there is no room even without the laggards."""
        self.release()
        room = self._small if size <= progress.SMALL_SIZE else self._large
        size = max(size, _LEAST_SIZE)
        if not room.fits(size, self._shares):
            laggards = [hold for hold in self._moving if hold._room is room and hold._lags()]
            while laggards and not room.fits(size, self._shares):
                laggards.pop()._give_way()
            if not room.fits(size, self._shares):
                return False
        self._room = room
        self._size = size
        room.add(size, self._shares)
        return True

    def release(self) -> None:
        self._room.add(-self._size, self._shares)
        self._size = 0

    @asynccontextmanager
    async def moving(self) -> AsyncIterator[None]:
        """Ends the block with `TimeoutError` if its transfer lags while another needs the room."""
        async with asyncio.timeout(None) as timeout:
            pace = progress.Pace(progress.LAG_RATE, progress.LAG_SECONDS)
            self._transfer = _Transfer(pace, timeout)
            self._moving.add(self)
            try:
                yield
            finally:
                self._moving.discard(self)
                self._transfer = None

    def moved(self, size: int) -> None:
        if self._transfer:
            self._transfer.pace.moved(size)

    def _lags(self) -> bool:
        return bool(self._size and self._transfer and self._transfer.pace.until < loop_time())

    def _give_way(self) -> None:
        self.release()
        self._moving.discard(self)
        if self._transfer:
            self._transfer.timeout.reschedule(0)


class BufferBudget:
    """The two rooms of one run's server."""

    def __init__(self) -> None:
        self._small = _Room(SMALL_ROOM)
        self._large = _Room(LARGE_ROOM)
        self._moving: set[Reservation] = set()

    @property
    def used(self) -> int:
        return self._small.used + self._large.used

    @contextmanager
    def hold(self, key: str = "", address: str = "") -> Iterator[Reservation]:
        """It starts empty. With neither a key nor an address, it is the run's owner's."""
        shares = {key: _KEY_SHARE, address: _ADDRESS_SHARE}
        shares.pop("", None)
        hold = Reservation(self._small, self._large, self._moving, shares)
        try:
            yield hold
        finally:
            hold.release()
