"""Keeps a node that cannot be dialled waiting at a few DHT servers, where peers can ask for it."""

import asyncio
import random
from functools import partial

from node.bounded import keep_newest
from node.dht.client import Dht
from node.nat.hole_puncher import HolePuncher
from node.nat.monitor import ReachabilityMonitor
from node.nat.probe import observe
from node.nat.rendezvous import wait_at
from node.protocol.peer import MAX_RENDEZVOUS, DhtServer
from node.runtime.concurrency import background, loop_time

# Each may have an address in both IP versions.
_PLACES = MAX_RENDEZVOUS // 2
# Between searches for one, with none and with some.
_EAGER_SECONDS = 2.0
_PATIENT_SECONDS = 30.0
# For one that is full or gone.
_SHUN_SECONDS = 60.0
_MAX_SHUNNED = 1024
_SETTLE_SECONDS = 3.0


class RendezvousClient:
    """Chooses a node's rendezvous servers, and replaces those that fail."""

    def __init__(
        self, dht: Dht, monitor: ReachabilityMonitor, hole_puncher: HolePuncher | None
    ) -> None:
        self._dht = dht
        self._monitor = monitor
        self._hole_puncher = hole_puncher
        self._waiting_at: dict[str, list[DhtServer]] = {}
        self._taken: set[str] = set()
        self._shunned: dict[str, float] = {}
        # It may be this node's own connection that is down.
        self._last_good = ""

    @property
    def addresses(self) -> tuple[DhtServer, ...]:
        return tuple(each for some in self._waiting_at.values() for each in some)

    async def settled(self) -> None:
        """Wait a moment for the first server, if this node needs one."""
        monitor = self._monitor
        await monitor.changes.until(
            lambda: self._waiting_at or not monitor.reachability.closed_versions, _SETTLE_SECONDS
        )

    async def keep(self) -> None:
        monitor = self._monitor
        hole_puncher = self._hole_puncher
        while hole_puncher:
            reachability = monitor.reachability
            hole_puncher.backoff.forget()  # They were for the routers of another network.
            self._shunned.clear()
            places = range(_PLACES if reachability.closed_versions else 0)
            async with background(*(self._fill(place, hole_puncher) for place in places)):
                await monitor.changes.until(lambda: monitor.reachability is not reachability)  # noqa: B023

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
                        self._monitor.changes.notify()
                pause = _EAGER_SECONDS if key == self._last_good else _SHUN_SECONDS
                self._shunned[key] = loop_time() + pause
                keep_newest(self._shunned, _MAX_SHUNNED)
            else:
                await asyncio.sleep(_PATIENT_SECONDS if place else _EAGER_SECONDS)

    async def _choose(self, is_first: bool) -> list[DhtServer]:
        """One server's addresses. The first is a bootstrap if that will do; others spread load."""
        servers = await self._dht.servers()
        free = [
            server
            for server in servers
            if server.version in self._monitor.reachability.closed_versions
            if server.key not in self._taken and self._shunned.get(server.key, 0) < loop_time()
        ]
        if not free:
            return []
        chosen = free[0] if is_first else random.choice(free)
        return [server for server in free if server.key == chosen.key]

    async def _wait_at(self, addresses: list[DhtServer], hole_puncher: HolePuncher) -> None:
        """A stream that breaks is opened again without a word to the peers."""
        working = [each for each in addresses if await observe([each])]
        has_waited = bool(working)

        def begun() -> None:
            nonlocal has_waited
            has_waited = True
            key = working[0].key
            if key in self._taken and key not in self._waiting_at:
                self._waiting_at[key] = working
                self._monitor.changes.notify()

        while has_waited:
            has_waited = False
            answer = partial(hole_puncher.answer, rendezvous=working)
            await wait_at(self._dht, working[0], begun, answer)
            await asyncio.sleep(1.0)
