"""The DHT as the daemon sees it: a few asyncio calls, each with a deadline."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from node.dht.addresses import Endpoint
from node.dht.libp2p_host import Host, open_host
from node.protocol.envelope import Key

T = TypeVar("T")

_LOOKUP_SECONDS = 8.0
_CALL_SECONDS = 20.0
_REJOIN_SECONDS = 60.0

log = logging.getLogger(__name__)


class Dht:
    """Calls never raise for a peer's sake: they return what was learned in time."""

    def __init__(self, host: Host, nursery: trio.Nursery, endpoint: Endpoint) -> None:
        self._host = host
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        #: What others pass as --bootstrap.
        self.address = f"{Endpoint(endpoint.hosts()[0], host.port)}/p2p/{host.peer_id}"

    async def join(self, bootstraps: list[str]) -> bool:
        """Whether any bootstrap answered."""
        reached = await asyncio.gather(*(self._call(self._host.connect, b) for b in bootstraps))
        if any(reached):
            await self._call(self._host.explore)
        return any(reached)

    async def join_patiently(self, bootstraps: list[str], waiting: Callable[[str], None]) -> None:
        pause = 1.0
        while bootstraps and not await self.join(bootstraps):
            waiting(f"waiting for a bootstrap: no answer from {', '.join(bootstraps)}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, 15.0)

    async def stay_joined(self, bootstraps: list[str]) -> None:
        """Keep dialling, so that a bootstrap that was restarted learns of this node again."""
        while True:
            await asyncio.sleep(_REJOIN_SECONDS)
            await self.join(bootstraps)

    async def put(self, key: str, record: bytes) -> None:
        await self._call(self._host.put, key, record)

    async def get(self, key: str) -> bytes | None:
        """A record that has passed `node.dht.entries.sequence_of`."""
        return await self._call(self._host.get, key, _LOOKUP_SECONDS)

    async def provide(self, topic: str) -> None:
        await self._call(self._host.provide, topic)

    async def providers(self, topic: str) -> list[str]:
        return await self._call(self._host.providers, topic, _LOOKUP_SECONDS) or []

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
async def open_dht(key: Key, endpoint: Endpoint) -> AsyncIterator[Dht]:
    """Run libp2p under trio in a thread of its own."""
    started: Future[Dht] = Future()
    started.set_running_or_notify_cancel()

    async def serve() -> None:
        async with open_host(key, endpoint) as host, trio.open_nursery() as nursery:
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
