"""A daemon's plain HTTP server, by default on loopback: `/health`, `/metrics` and its pages.

It has a thread of its own, since a full disk may hold the daemon's event loop still.
"""

import asyncio
import ipaddress
import re
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client import generate_latest as render
from prometheus_client.core import GaugeMetricFamily

from node.runtime import disk
from node.runtime.addresses import Endpoint
from node.runtime.concurrency import in_own_loop

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
#: Gives some gauges, by name.
Gauges = Callable[[], Mapping[str, float]]
#: Gives the reason why the daemon cannot do its work just now, if it cannot.
Trouble = Callable[[], str | None]
#: From a query's parameters to a content type and a body.
Document = Callable[[Mapping[str, str]], Coroutine[Any, Any, tuple[str, bytes]]]


class Monitor:
    """What a daemon's HTTP server shows: its health, its gauges and its pages.

    The `standing` pages are made in the server's thread, and all else in the daemon's event loop.
    """

    def __init__(
        self, gauges: Sequence[Gauges], trouble: Trouble, standing: Mapping[str, Document]
    ) -> None:
        self.url = ""
        self._loop = asyncio.get_running_loop()
        self._standing = standing
        self._gauges = list(gauges)
        self._troubles = [trouble]
        self._pages: dict[str, Document] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    @contextmanager
    def showing(
        self, pages: Mapping[str, Document], gauges: Gauges, trouble: Trouble
    ) -> Iterator[None]:
        """Serve these too during the block. `/health` must answer long before they exist."""
        self._pages |= pages
        self._gauges.append(gauges)
        self._troubles.append(trouble)
        try:
            yield
        finally:
            self._gauges.remove(gauges)
            self._troubles.remove(trouble)
            for path in pages:
                del self._pages[path]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for source in self._gauges:
            for name, value in source().items():
                metric = "intellect_" + re.sub(r"[^A-Za-z0-9]", "_", name)
                yield GaugeMetricFamily(metric, name, value)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ["GET"])
        if request.path == "/health":
            trouble = disk.trouble() or await self._in_daemon(self._trouble())
            body = {"ok": trouble is None, "trouble": trouble}
            return web.json_response(body, status=503 if trouble else 200)
        if request.path == "/metrics":
            kind = CONTENT_TYPE_LATEST
            content = await self._in_daemon(self._metrics())
        elif page := self._pages.get(request.path):
            kind, content = await self._in_daemon(page(request.query))
        elif page := self._standing.get(request.path):
            kind, content = await page(request.query)
        else:
            raise web.HTTPNotFound
        headers = {
            "Content-Type": kind,
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
        }
        return web.Response(body=content, headers=headers)

    async def _trouble(self) -> str | None:
        return next(filter(None, (each() for each in self._troubles)), None)

    async def _metrics(self) -> bytes:
        return render(self._registry)

    async def _in_daemon(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


@asynccontextmanager
async def open_monitor(
    endpoint: Endpoint,
    gauges: Sequence[Gauges],
    trouble: Trouble = lambda: None,
    standing: Mapping[str, Document] | None = None,
) -> AsyncIterator[Monitor]:
    monitor = Monitor(gauges, trouble, standing or {})
    async with in_own_loop(serve_locally(endpoint, monitor.handle)) as url:
        monitor.url = url
        yield monitor


@asynccontextmanager
async def serve_locally(endpoint: Endpoint, handler: Handler) -> AsyncIterator[str]:
    """Yields the URL. On loopback it refuses other host names, which would let a web page in."""

    async def guarded(request: web.BaseRequest) -> web.StreamResponse:
        if _is_loopback(endpoint.host) and not _is_loopback(request.url.host or ""):
            raise web.HTTPForbidden(text="this server answers only to localhost")
        return await handler(request)  # type: ignore[arg-type]

    with endpoint.bind() as socket:
        runner = web.ServerRunner(web.Server(guarded, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        try:
            site = web.SockSite(runner, socket)
            await site.start()
            yield site.name
        finally:
            await runner.cleanup()


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
