"""Keeps a node that cannot be dialled waiting at a few DHT servers, where peers can ask for it."""

import asyncio
import random
import time
from functools import partial

from node.bounded import keep_newest
from node.dht.client import Dht
from node.nat.hole_puncher import HolePuncher
from node.nat.monitor import ReachabilityMonitor
from node.nat.probe import first_sight
from node.protocol.peer import MAX_RENDEZVOUS, DhtServer
from node.runtime.concurrency import background

# Each may have an address in both IP versions.
_PLACES = MAX_RENDEZVOUS // 2
# Between searches for one, with none and with some.
_EAGER_SECONDS, _PATIENT_SECONDS = 2.0, 30.0
# For one that is full or gone.
_SHUN_SECONDS, _MAX_SHUNNED = 60.0, 1024
_SETTLE_SECONDS = 3.0


class RendezvousClient:
    def __init__(
        self, dht: Dht, line: ReachabilityMonitor, hole_puncher: HolePuncher | None
    ) -> None:
        self._dht = dht
        self._line = line
        self._hole_puncher = hole_puncher
        self._waiting_at: dict[str, list[DhtServer]] = {}
        self._taken: set[str] = set()
        self._shunned: dict[str, float] = {}
        # It may be this node's own line that is down.
        self._last_good = ""

    @property
    def addresses(self) -> tuple[DhtServer, ...]:
        return tuple(each for some in self._waiting_at.values() for each in some)

    async def settled(self) -> None:
        """Gives the first one a moment."""
        line = self._line
        await line.changes.until(
            lambda: self._waiting_at or not line.reach.closed_versions, _SETTLE_SECONDS
        )

    async def keep(self) -> None:
        line = self._line
        while hole_puncher := self._hole_puncher:
            reach = line.reach
            hole_puncher.pauses.forget()  # They were for the routers of another network.
            self._shunned.clear()
            places = range(_PLACES if reach.closed_versions else 0)
            async with background(*(self._fill(place, hole_puncher) for place in places)):
                await line.changes.until(lambda: line.reach is not reach)  # noqa: B023

    async def _fill(self, place: int, hole_puncher: HolePuncher) -> None:
        await asyncio.sleep(place * _EAGER_SECONDS)
        while True:
            if addresses := await self._choose(is_first=not place):
                key = addresses[0].key
                self._taken.add(key)
                try:
                    await self._wait_at(addresses, hole_puncher)
                finally:
                    self._taken.remove(key)
                    if self._waiting_at.pop(key, None):
                        self._last_good = key
                        self._line.changes.notify()
                pause = _EAGER_SECONDS if key == self._last_good else _SHUN_SECONDS
                self._shunned[key] = time.monotonic() + pause
                keep_newest(self._shunned, _MAX_SHUNNED)
            else:
                await asyncio.sleep(_PATIENT_SECONDS if place else _EAGER_SECONDS)

    async def _choose(self, is_first: bool) -> list[DhtServer]:
        """The first is a bootstrap if that will do. The others spread the load."""
        servers, now = await self._dht.servers(), time.monotonic()
        servers = [each for each in servers if each.version in self._line.reach.closed_versions]
        free = [
            s for s in servers if s.key not in self._taken and self._shunned.get(s.key, 0) < now
        ]
        chosen = (free[0] if is_first else random.choice(free)) if free else None
        return [each for each in free if chosen and each.key == chosen.key]

    async def _wait_at(self, addresses: list[DhtServer], hole_puncher: HolePuncher) -> None:
        """A stream that breaks is opened again without a word to the peers."""
        working = [each for each in addresses if await first_sight([each])]
        has_waited = bool(working)

        def begun() -> None:
            nonlocal has_waited
            has_waited, key = True, working[0].key
            if key in self._taken and key not in self._waiting_at:
                self._waiting_at[key] = working
                self._line.changes.notify()

        while has_waited:
            has_waited = False
            await self._dht.wait_at(
                working[0], begun, partial(hole_puncher.answer, rendezvous=working)
            )
            await asyncio.sleep(1.0)
