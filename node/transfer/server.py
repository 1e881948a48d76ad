"""The HTTPS routes that a node serves. `docs/transfer.md` lists them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from node.dht.addresses import Endpoint
from node.errors import Busy, Refused, Unavailable
from node.protocol.fields import Blob, MiB, encode
from node.protocol.manifest import Part, Shard
from node.protocol.peer import NodeRecord
from node.protocol.pool import MAX_PARCEL_SIZE
from node.transfer import codecs
from node.transfer.blocklist import Blocklist
from node.transfer.download import PROBE_SIZE
from node.transfer.guard import Guard, check_invite, network_of
from node.transfer.store import Store
from node.transfer.swarm import MAX_RECORDS_EXCHANGED, Swarm
from node.transfer.switchboard import POLL_SECONDS, Switchboard
from node.transfer.tls import new_certificate
from node.transfer.uploads import Uploads

_BODY_SECONDS = 1200.0
_WRITE_SECONDS = 60.0
_MAX_INCOMING_SIZE = 256 * MiB
_STATUSES = {"oversized": 413, "rate-limit": 429, "blocked": 403, "not-invited": 403}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Visit:
    """A request that the guard has let in."""

    request: web.Request
    swarm: Swarm
    key: str

    def number(self, name: str, default: int) -> int:
        try:
            return int(self.request.query[name]) if name in self.request.query else default
        except ValueError:
            raise Refused("malformed", f"{name!r} is not a number") from None

    @property
    def part(self) -> tuple[str, Part]:
        return self.request.match_info["digest"], cast(Part, self.request.match_info["part"])


_View = Callable[[_Visit], Awaitable[web.StreamResponse]]


class Server:
    """Answers 404 until it is given a `swarm`, and to calls until it is given an `answer`."""

    def __init__(self, port: int, certificate: str, uploads: Uploads, blocklist: Blocklist) -> None:
        self.port = port
        self.certificate = certificate
        self.uploads = uploads
        self.swarm: Swarm | None = None
        self.answer: Callable[[bytes], Awaitable[bytes]] | None = None
        self.switchboard: Switchboard | None = None
        self._guard = Guard(certificate, blocklist)
        self._incoming = 0

    def routes(self) -> list[web.RouteDef]:
        run, digest = "/v1/runs/{run}", "{digest:[0-9a-f]{64}}"
        part, number = f"{run}/checkpoints/{digest}/{{part:shards|delta}}", "{number:[0-9]{1,18}}"
        return [
            web.get(f"{run}/head", self._guarded(self._head, public=True)),
            web.post(f"{run}/peers", self._guarded(self._peers, public=True)),
            web.post(f"{run}/calls", self._guarded(self._call, public=True)),
            web.get(f"{run}/calls", self._guarded(self._collect)),
            web.post(f"{run}/calls/{number}", self._guarded(self._reply)),
            web.get(f"{run}/probe", self._guarded(self._probe)),
            web.get(f"{run}/blobs/{digest}", self._guarded(self._blob)),
            web.get(part, self._guarded(self._offer)),
            web.get(f"{part}/{number}", self._guarded(self._piece)),
        ]

    def _guarded(self, view: _View, public: bool = False) -> Handler:
        """`public` routes are those that a node needs in order to become a member."""

        async def handle(request: web.Request) -> web.StreamResponse:
            swarm, headers = self.swarm, request.headers
            if swarm is None or request.match_info["run"] != swarm.id:
                raise web.HTTPNotFound
            banned = swarm.head.banned if swarm.signed_head and not public else ()
            authorization = headers.get("Authorization", "")
            key = self._guard.admit(request.remote or "", authorization, swarm.owner, banned)
            if swarm.run.body.members_only and not public and key != swarm.owner:
                check_invite(headers.get("Invite", ""), key, swarm.id, swarm.owner)
            return await view(_Visit(request, swarm, key))

        return handle

    async def _head(self, visit: _Visit) -> web.StreamResponse:
        swarm, after = visit.swarm, visit.number("after", -1)
        await swarm.head_after(after, POLL_SECONDS if "after" in visit.request.query else 0)
        if swarm.signed_head and swarm.sequence > after:
            return web.Response(body=swarm.signed_head.raw)
        return web.Response(status=204)

    async def _peers(self, visit: _Visit) -> web.StreamResponse:
        peers = visit.swarm.peers
        if record := await self._body(visit.request, NodeRecord.LIMIT):
            visit.swarm.offer_peer(record)
        best = peers.owner() + peers.ready("relay")[:8] + peers.ready()
        records = dict.fromkeys(peer.record.raw for peer in best if not peer.failures)
        return web.Response(body=encode(list(records)[:MAX_RECORDS_EXCHANGED]))

    async def _probe(self, visit: _Visit) -> web.StreamResponse:
        return await self._send(visit, bytes(PROBE_SIZE))

    async def _blob(self, visit: _Visit) -> web.StreamResponse:
        store, digest = visit.swarm.store, visit.request.match_info["digest"]
        if (size := store.blob_size(digest)) is None:
            raise web.HTTPNotFound
        with self.uploads.slot(visit.key, network_of(visit.request.remote or ""), size):
            return await self._send(visit, await asyncio.to_thread(store.get, digest))

    async def _offer(self, visit: _Visit) -> web.StreamResponse:
        """A bit for each piece that is here, as soon as there are not `count` of them."""
        swarm, count = visit.swarm, visit.number("count", -1)

        def here() -> int:
            return swarm.store.which(swarm.catalog.pieces(*visit.part))

        await swarm.arrivals.until(lambda: here().bit_count() != count, POLL_SECONDS)
        pieces = here()
        return web.Response(body=pieces.to_bytes(max(1, (pieces.bit_length() + 7) // 8), "little"))

    async def _piece(self, visit: _Visit) -> web.StreamResponse:
        swarm, number = visit.swarm, int(visit.request.match_info["number"])
        pieces = swarm.catalog.pieces(*visit.part)
        if number >= len(pieces) or not swarm.store.has(pieces[number].digest):
            raise web.HTTPNotFound
        swarm.catalog.hold(*visit.part)
        piece, packed = pieces[number], "packed" in visit.request.query
        with self.uploads.slot(visit.key, network_of(visit.request.remote or ""), piece.size):
            if seeding := swarm.seeding(*visit.part):
                seeding.take(number, passes_on=visit.key in swarm.peers)
            return await self._send(
                visit, await asyncio.to_thread(_load, swarm.store, piece, packed)
            )

    async def _call(self, visit: _Visit) -> web.StreamResponse:
        if self.answer is None:
            raise web.HTTPNotFound
        parcel = await self._body(visit.request, MAX_PARCEL_SIZE)
        return await self._send(visit, await self.answer(parcel))

    async def _collect(self, visit: _Visit) -> web.StreamResponse:
        return await self._send(
            visit, encode(await self._for_owner(visit).collect("anew" in visit.request.query))
        )

    async def _reply(self, visit: _Visit) -> web.StreamResponse:
        switchboard, number = self._for_owner(visit), int(visit.request.match_info["number"])
        switchboard.reply(number, await self._body(visit.request, MAX_PARCEL_SIZE))
        return web.Response(status=204)

    def _for_owner(self, visit: _Visit) -> Switchboard:
        if self.switchboard is None:
            raise web.HTTPNotFound
        if visit.key != visit.swarm.owner:
            raise Refused("wrong-signer", "only the run's owner may collect or answer calls")
        return self.switchboard

    async def _send(self, visit: _Visit, data: bytes | None) -> web.StreamResponse:
        if data is None:
            raise web.HTTPNotFound
        response = web.StreamResponse()
        response.content_length = len(data)
        await response.prepare(visit.request)
        async for chunk in self.uploads.paced(data):
            async with asyncio.timeout(_WRITE_SECONDS):
                await response.write(chunk)
        return response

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
                        raise Busy("this node is receiving too much at once")
        finally:
            self._incoming -= size
        return b"".join(chunks)


def _load(store: Store, piece: Blob, packed: bool) -> bytes | None:
    data = store.get(piece.digest)
    if data and packed and isinstance(piece, Shard) and codecs.packs_well(data, piece.dtype):
        return min(data, codecs.pack(data, piece.dtype), key=len)
    return data


@web.middleware
async def _name_the_cause(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refusal:
        # A flood must not become a flood of the log.
        level = logging.DEBUG if refusal.reason in ("rate-limit", "blocked") else logging.INFO
        log.log(level, "refused a request from %s: %s", request.remote, refusal)
        return web.Response(status=_STATUSES.get(refusal.reason, 400), text=str(refusal))
    except Unavailable as error:
        return web.Response(status=409 if isinstance(error, Busy) else 503, text=str(error))
    except (ConnectionError, TimeoutError):
        if request.transport:
            request.transport.abort()
        raise web.HTTPRequestTimeout from None


@asynccontextmanager
async def open_server(
    endpoint: Endpoint, home: Path, uploads: Uploads, blocklist: Blocklist
) -> AsyncIterator[Server]:
    with endpoint.bind() as socket:
        context, certificate = new_certificate(home)
        server = Server(socket.getsockname()[1], certificate, uploads, blocklist)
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
