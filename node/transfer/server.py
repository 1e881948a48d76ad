"""The HTTPS routes that a node serves, all under /v1/runs/{run}/.

GET  head?after=N    the head, as soon as its sequence number is above N
GET  blobs/{digest}  a manifest, shard, delta or task page
POST peers           the caller's node record, for some of this node's peers'
POST calls           a parcel for the owner, answered by the owner's (owner and relays)
GET  calls           the waiting calls (relays; only the owner may ask)
POST calls/{number}  the reply to one of them (likewise)
"""

import asyncio
import base64
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from node.dht.addresses import Endpoint
from node.errors import Refused, Unavailable
from node.protocol.envelope import verify
from node.protocol.fields import MiB, encode
from node.protocol.peer import NodeRecord, Pass
from node.protocol.pool import MAX_PARCEL_SIZE
from node.transfer.swarm import MAX_RECORDS_EXCHANGED, Swarm
from node.transfer.switchboard import POLL_SECONDS, Switchboard
from node.transfer.tls import new_certificate

_BODY_SECONDS = 1200.0
_MAX_INCOMING_SIZE = 512 * MiB
_MAX_OPEN_BLOBS = 64

log = logging.getLogger(__name__)


class Server:
    """Answers 404 until it is given a `swarm`, and to calls until it is given an `answer`."""

    def __init__(self, port: int, certificate: str) -> None:
        self.port = port
        self.certificate = certificate
        self.swarm: Swarm | None = None
        self.answer: Callable[[bytes], Awaitable[bytes]] | None = None
        self.switchboard: Switchboard | None = None
        self._incoming = 0
        self._open_blobs = asyncio.Semaphore(_MAX_OPEN_BLOBS)

    def routes(self) -> list[web.RouteDef]:
        run = "/v1/runs/{run}"
        return [
            web.get(run + "/head", self._head),
            web.get(run + "/blobs/{digest:[0-9a-f]{64}}", self._blob),
            web.post(run + "/peers", self._peers),
            web.post(run + "/calls", self._call),
            web.get(run + "/calls", self._collect),
            web.post(run + "/calls/{number:[0-9]{1,18}}", self._reply),
        ]

    async def _head(self, request: web.Request) -> web.StreamResponse:
        swarm = self._swarm(request)
        try:
            after = int(request.query.get("after", -1))
        except ValueError:
            raise Refused("malformed", "'after' is not a number") from None
        if await swarm.head_after(after, POLL_SECONDS) and swarm.signed_head:
            return web.Response(body=swarm.signed_head.raw)
        return web.Response(status=204)

    async def _blob(self, request: web.Request) -> web.StreamResponse:
        store, digest = self._swarm(request).store, request.match_info["digest"]
        async with self._open_blobs:
            if not store.has(digest) or not (data := await asyncio.to_thread(store.get, digest)):
                raise web.HTTPNotFound
            response = web.StreamResponse()
            response.content_length = len(data)
            await response.prepare(request)
            # Through TLS, 1 MiB writes are several times faster than aiohttp's file response.
            for start in range(0, len(data), MiB):
                await asyncio.wait_for(response.write(memoryview(data)[start : start + MiB]), 60)
            return response

    async def _peers(self, request: web.Request) -> web.StreamResponse:
        swarm = self._swarm(request)
        if record := await self._body(request, NodeRecord.LIMIT):
            swarm.offer_peer(record)
        best = swarm.peers.owner() + swarm.peers.ready("relay")[:8] + swarm.peers.ready()
        records = dict.fromkeys(peer.record.raw for peer in best if not peer.failures)
        return web.Response(body=encode(list(records)[:MAX_RECORDS_EXCHANGED]))

    async def _call(self, request: web.Request) -> web.StreamResponse:
        self._swarm(request)
        if self.answer is None:
            raise web.HTTPNotFound
        return web.Response(body=await self.answer(await self._body(request, MAX_PARCEL_SIZE)))

    async def _collect(self, request: web.Request) -> web.StreamResponse:
        return web.Response(body=encode(await self._for_owner(request).collect()))

    async def _reply(self, request: web.Request) -> web.StreamResponse:
        switchboard = self._for_owner(request)
        parcel = await self._body(request, MAX_PARCEL_SIZE)
        switchboard.reply(int(request.match_info["number"]), parcel)
        return web.Response(status=204)

    def _swarm(self, request: web.Request) -> Swarm:
        if self.swarm is None or request.match_info["run"] != self.swarm.id:
            raise web.HTTPNotFound
        return self.swarm

    def _for_owner(self, request: web.Request) -> Switchboard:
        owner = self._swarm(request).owner
        if self.switchboard is None:
            raise web.HTTPNotFound
        try:
            raw = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Pass "))
        except ValueError:
            raise Refused("malformed", "the Authorization header is not a pass") from None
        if verify(raw, Pass, signer=owner).body.certificate != self.certificate:
            raise Refused("forged", "the pass is for another server")
        return self.switchboard

    async def _body(self, request: web.Request, limit: int) -> bytes:
        if (request.content_length or 0) > limit:
            raise Refused("oversized", f"a body of {request.content_length} bytes; limit {limit}")
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.content.iter_any():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._incoming += len(chunk)
                    if size > limit:
                        raise Refused("oversized", f"a body of more than {limit} bytes")
                    if self._incoming > _MAX_INCOMING_SIZE:
                        raise Unavailable("this node is receiving too much at once")
        finally:
            self._incoming -= size
        return b"".join(chunks)


@web.middleware
async def _name_the_cause(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refusal:
        log.info("refused a request from %s: %s", request.remote, refusal)
        return web.Response(status=413 if refusal.reason == "oversized" else 400, text=str(refusal))
    except Unavailable as error:
        return web.Response(status=503, text=str(error))
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
        raise web.HTTPRequestTimeout from None


@asynccontextmanager
async def open_server(endpoint: Endpoint, home: Path) -> AsyncIterator[Server]:
    with endpoint.bind() as socket:
        context, certificate = new_certificate(home)
        server = Server(socket.getsockname()[1], certificate)
        app = web.Application(middlewares=[_name_the_cause])
        app.add_routes(server.routes())
        # aiohttp would log a traceback for every malformed request.
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=75,
            shutdown_timeout=0.1,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, socket, ssl_context=context).start()
            yield server
        finally:
            await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
