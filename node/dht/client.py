"""The DHT as the daemon sees it: a few asyncio calls, each with a deadline."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from node.dht.dial_back import ask_dial_back, offer_dial_backs
from node.dht.libp2p_host import Host, open_host
from node.dht.lookups import Lookups
from node.protocol.envelope import Key
from node.runtime.addresses import Endpoint, Scope
from node.runtime.home import MAX_REMEMBERED, merge_peers
from node.runtime.status import Activity, Waiting

T = TypeVar("T")

MAX_CONNECTIONS = 300
_CALL_SECONDS = 20.0
_REJOIN_SECONDS, _REMEMBER_SECONDS = 60.0, 5.0
_THOROUGH_SECONDS = 20.0

log = logging.getLogger(__name__)


def now_and_then() -> Iterator[bool]:
    """For a loop that polls: whether each turn's lookups are to be thorough."""
    due = 0.0
    while True:
        if thorough := time.monotonic() >= due:
            due = time.monotonic() + _THOROUGH_SECONDS
        yield thorough


class Dht:
    """Calls never raise for a peer's sake: they return what was learned in time."""

    def __init__(self, host: Host, nursery: trio.Nursery, endpoint: Endpoint) -> None:
        self.port = host.port
        #: Some of the peers that it has known, the latest first.
        self.known: list[str] = []
        self._host = host
        self._lookups = Lookups(host, nursery)
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._endpoint = Endpoint(endpoint.hosts()[0], host.port)

    @property
    def address(self) -> str:
        """What others pass as --bootstrap."""
        return f"{self._endpoint}/p2p/{self._host.peer_id}"

    @property
    def figures(self) -> dict[str, float]:
        records = len(self._host.kademlia.value_store.store)
        peers = self._host.kademlia.routing_table.size()
        return {
            "dht_peers": peers,
            "dht_records": records,
            "dht_connections": self._host.connections,
        }

    def keep_to_bootstraps(self) -> None:
        """So that no other peer of the DHT sees this node's address."""
        self._host.gate.bootstraps_only = True

    async def serve(self, endpoints: list[Endpoint]) -> None:
        """Become a server of the DHT, at these addresses."""

        async def begin() -> None:
            self._host.serve(endpoints)
            offer_dial_backs(self._host)

        self._endpoint = endpoints[0]
        await self._call(begin)

    async def join(self, bootstraps: Sequence[str], remembered: Sequence[str] = ()) -> bool:
        """Whether any bootstrap answered, or failing that, any peer that was known before."""
        self.known = merge_peers(self.known, remembered)
        for addresses, given in ((bootstraps, True), (self.known, False)):
            if await self._call(self._lookups.greet, addresses, given):
                await self.explore()
                return True
        return False

    async def explore(self) -> None:
        await self._call(self._lookups.explore)
        await self._note_known()

    async def _note_known(self) -> None:
        present = await self._call(self._lookups.known, MAX_REMEMBERED)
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

    async def dial_back(self, https_port: int, certificate: str) -> tuple[bool, str] | None:
        return await self._call(ask_dial_back, self._host, https_port, certificate)

    async def put(self, key: str, record: bytes) -> None:
        await self._call(self._lookups.put, key, record)

    async def get(self, key: str, thorough: bool = True) -> bytes | None:
        """A record that has passed `node.dht.entries.sequence_of`.

        A lookup that is not `thorough` asks only the bootstraps, and is cheap enough to poll with.
        """
        return await self._call(self._lookups.get, key, thorough)

    async def provide(self, topic: str) -> None:
        await self._call(self._lookups.provide, topic)

    async def providers(self, topic: str, thorough: bool = True) -> list[str]:
        return await self._call(self._lookups.providers, topic, thorough) or []

    async def _call(self, function: Callable[..., Awaitable[T]], *arguments: object) -> T | None:
        future: Future[T | None] = Future()
        future.set_running_or_notify_cancel()

        async def run() -> None:
            result = None
            try:
                with trio.move_on_after(_CALL_SECONDS):
                    result = await function(*arguments)
            except Exception as error:  # libp2p's errors have no common base.
                log.debug("DHT %s failed: %r", function.__name__, error)
            finally:
                future.set_result(result)

        self._token.run_sync_soon(self._nursery.start_soon, run)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._token.run_sync_soon(self._nursery.cancel_scope.cancel)


@asynccontextmanager
async def open_dht(
    key: Key, endpoint: Endpoint, scope: Scope | None = None, max_connections: int = MAX_CONNECTIONS
) -> AsyncIterator[Dht]:
    """Run libp2p under trio in a thread of its own."""
    started: Future[Dht] = Future()
    started.set_running_or_notify_cancel()

    async def serve() -> None:
        async with (
            open_host(key, endpoint, scope or Scope(), max_connections) as host,
            trio.open_nursery() as nursery,
        ):
            started.set_result(Dht(host, nursery, endpoint))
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
