"""A daemon's plain HTTP server, by default on loopback: `/health`, `/metrics` and its pages."""

import ipaddress
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client import generate_latest as render
from prometheus_client.core import GaugeMetricFamily

from node.runtime.addresses import Endpoint

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Monitor:
    def __init__(self) -> None:
        self.url = ""
        #: Each gives some gauges, by name.
        self.sources: list[Callable[[], Mapping[str, float]]] = []
        #: Why the daemon cannot do its work just now, if it cannot.
        self.trouble: Callable[[], str | None] = lambda: None
        #: By path, a content type and a body.
        self.pages: dict[str, Callable[[], tuple[str, bytes]]] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for source in self.sources:
            for name, value in source().items():
                yield GaugeMetricFamily(
                    "intellect_" + re.sub(r"[^A-Za-z0-9]", "_", name), name, value
                )

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ["GET"])
        if request.path == "/health":
            trouble = self.trouble()
            body = {"ok": trouble is None, "trouble": trouble}
            return web.json_response(body, status=503 if trouble else 200)
        if request.path == "/metrics":
            kind, content = CONTENT_TYPE_LATEST, render(self._registry)
        elif request.path in self.pages:
            kind, content = self.pages[request.path]()
        else:
            raise web.HTTPNotFound
        headers = {"Content-Type": kind, "Cache-Control": "no-store"}
        return web.Response(body=content, headers=headers | {"X-Content-Type-Options": "nosniff"})


@asynccontextmanager
async def open_monitor(endpoint: Endpoint) -> AsyncIterator[Monitor]:
    monitor = Monitor()
    async with serve_locally(endpoint, monitor.handle) as monitor.url:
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
            await (site := web.SockSite(runner, socket)).start()
            yield site.name
        finally:
            await runner.cleanup()


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
