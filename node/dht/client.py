"""The DHT as the daemon sees it: a few asyncio calls, each with a deadline."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import trio

from node.dht.libp2p_host import HostServices, Libp2pHost, open_host
from node.dht.lookups import Lookups
from node.protocol.envelope import Key
from node.protocol.peer import DhtServer
from node.runtime.addresses import Endpoint, Scope
from node.runtime.home import MAX_REMEMBERED, merge_peers
from node.runtime.status import Activity, Waiting

T = TypeVar("T")

MAX_CONNECTIONS = 300
_CALL_SECONDS = 20.0
_REJOIN_SECONDS = 60.0
_REMEMBER_SECONDS = 5.0
_THOROUGH_SECONDS = 20.0

log = logging.getLogger(__name__)


def now_and_then() -> Iterator[bool]:
    """For a loop that polls: whether each turn's lookups are to be thorough."""
    due = 0.0
    while True:
        thorough = time.monotonic() >= due
        if thorough:
            due = time.monotonic() + _THOROUGH_SECONDS
        yield thorough


class Dht:
    """This node in the DHT. Calls never raise for a peer's sake: they give what came in time."""

    def __init__(
        self,
        host: Libp2pHost,
        nursery: trio.Nursery,
        endpoint: Endpoint,
        services: HostServices | None,
    ) -> None:
        self.port = host.port
        #: Some of the peers that it has known, the latest first.
        self.known: list[str] = []
        #: It runs under trio, so it is for the functions that are given to `call`.
        self.host = host
        self._lookups = Lookups(host, nursery)
        self._services = services
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._endpoint = Endpoint(endpoint.hosts()[0], host.port)

    @property
    def address(self) -> str:
        """What others pass as --bootstrap."""
        return self.address_at(self._endpoint)

    def address_at(self, endpoint: Endpoint) -> str:
        return f"{endpoint}/p2p/{self.host.peer_id}"

    @property
    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {
            "dht_peers": self.host.kademlia.routing_table.size(),
            "dht_records": len(self.host.kademlia.value_store.store),
            "dht_connections": self.host.connections,
        }
        return metrics | self._services.metrics if self._services else metrics

    @property
    def hides(self) -> bool:
        return self.host.gate.bootstraps_only

    def keep_to_bootstraps(self) -> None:
        """So that no other peer of the DHT sees this node's address."""
        self.host.gate.bootstraps_only = True

    async def serve(self, endpoints: list[Endpoint]) -> None:
        """Become a server of the DHT, at these addresses. With none, it no longer says where."""

        async def begin() -> None:
            self.host.serve(endpoints)
            if self._services:
                self._services.offer(self.host)

        if endpoints:
            self._endpoint = endpoints[0]
        await self.call(begin)

    async def join(self, bootstraps: Sequence[str], remembered: Sequence[str] = ()) -> bool:
        """Whether any bootstrap answered, or failing that, any peer that was known before."""
        self.known = merge_peers(self.known, remembered)
        for addresses, given in ((bootstraps, True), (self.known, False)):
            if await self.call(self._lookups.greet, addresses, given):
                await self.explore()
                return True
        return False

    async def explore(self) -> None:
        await self.call(self._lookups.explore)
        await self._note_known()

    async def _note_known(self) -> None:
        present = await self.call(self._lookups.known, MAX_REMEMBERED)
        self.known = merge_peers(present or (), self.known)

    async def join_patiently(
        self, bootstraps: list[str], waiting: Waiting, remembered: Sequence[str] = ()
    ) -> None:
        pause = 1.0
        while bootstraps and not await self.join(bootstraps, remembered):
            names = ", ".join(bootstraps)
            waiting(Activity("stuck", f"waiting for a bootstrap: no answer from {names}"))
            await asyncio.sleep(pause)
            pause = min(2 * pause, 15.0)

    async def stay_joined(
        self, bootstraps: list[str], remember: Callable[[list[str]], None] = lambda _: None
    ) -> None:
        """Keep dialling, so that a bootstrap that was restarted learns of this node again.

        Peers are remembered far more often: the first to join knew hardly any when it did.
        """
        due = time.monotonic() + _REJOIN_SECONDS
        while True:
            await asyncio.sleep(_REMEMBER_SECONDS)
            if time.monotonic() >= due:
                if not await self.join(bootstraps):
                    await self.explore()
                due = time.monotonic() + _REJOIN_SECONDS
            await self._note_known()
            remember(self.known)

    async def start_afresh(self, bootstraps: list[str]) -> None:
        """For a node whose own address has changed."""
        await self.call(self._lookups.start_afresh)
        await self.join(bootstraps)

    async def servers(self) -> list[DhtServer]:
        return await self.call(self.host.servers) or []

    async def put(self, key: str, record: bytes) -> None:
        await self.call(self._lookups.put, key, record)

    async def get(self, key: str, thorough: bool = True) -> bytes | None:
        """A record that has passed `node.dht.entries.sequence_of`.

        A lookup that is not `thorough` asks only the bootstraps, and is cheap enough to poll with.
        """
        return await self.call(self._lookups.get, key, thorough)

    async def provide(self, topic: str) -> None:
        await self.call(self._lookups.provide, topic)

    async def providers(self, topic: str, thorough: bool = True) -> list[str]:
        return await self.call(self._lookups.providers, topic, thorough) or []

    async def call(
        self,
        function: Callable[..., Awaitable[T]],
        *arguments: object,
        seconds: float = _CALL_SECONDS,
    ) -> T | None:
        """Run a function under trio. None if it fails, or does not return in time."""
        future: Future[T | None] = Future()
        future.set_running_or_notify_cancel()

        async def run() -> None:
            result = None
            try:
                with trio.move_on_after(seconds):
                    result = await function(*arguments)
            except Exception as error:  # libp2p's errors have no common base.
                log.debug("DHT %s failed: %r", function.__name__, error)
            finally:
                future.set_result(result)

        self._token.run_sync_soon(self._nursery.start_soon, run)
        return await asyncio.wrap_future(future)

    def call_soon(self, function: Callable[[], object]) -> None:
        """Run a plain function under trio, unless the DHT has been closed. Any thread may ask."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)

    def close(self) -> None:
        self._token.run_sync_soon(self._nursery.cancel_scope.cancel)


@asynccontextmanager
async def open_dht(
    key: Key,
    endpoint: Endpoint,
    scope: Scope | None = None,
    max_connections: int = MAX_CONNECTIONS,
    services: HostServices | None = None,
) -> AsyncIterator[Dht]:
    """Run libp2p under trio in a thread of its own."""
    started: Future[Dht] = Future()
    started.set_running_or_notify_cancel()

    async def serve() -> None:
        async with (
            open_host(key, endpoint, scope or Scope(), max_connections, services) as host,
            trio.open_nursery() as nursery,
        ):
            started.set_result(Dht(host, nursery, endpoint, services))
            await trio.sleep_forever()

    def main() -> None:
        try:
            trio.run(serve)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=main, name="libp2p", daemon=True)
    thread.start()
    dht = await asyncio.wrap_future(started)
    try:
        yield dht
    finally:
        if thread.is_alive():
            dht.close()
            await asyncio.to_thread(thread.join, 3)
