"""The HTTPS routes that a node serves. `docs/protocol.md` lists them."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from node.errors import Busy, Refused, Unavailable
from node.net.bans import Bans
from node.net.blocklist import Blocklist
from node.net.bodies import Bodies
from node.net.budget import BufferBudget, Reservation
from node.net.heads import Heads
from node.net.limits import MAX_JOIN_SIZE, Guard, check_invite, check_join, network_of, subnet_of
from node.net.peer_exchange import MAX_RECORDS_EXCHANGED
from node.net.peers import Peers
from node.net.progress import SMALL_SIZE
from node.net.rpc_queue import AnswerRpc, RpcQueue
from node.net.tls import TlsAcceptor, new_certificate
from node.net.uploads import Uploads
from node.protocol.fields import encode
from node.protocol.peer import NodeRecord
from node.protocol.pool import MAX_MESSAGE_SIZE
from node.protocol.run import RunId
from node.runtime.addresses import Endpoint, Scope, is_public
from node.runtime.concurrency import background

# Bitmaps, and most heads and replies, do not count towards the upload cap.
_UNPACED_SIZE = 2048
_NUMBER = "[0-9]{1,18}"
_STATUSES = {"oversized": 413, "rate-limit": 429, "blocked": 403, "not-invited": 403}

log = logging.getLogger(__name__)


#: Takes a GET's path and query, and the asker's key and network. Holds the answer for a block.
LookUp = Callable[[str, str, str], AbstractAsyncContextManager[bytes | None]]


@dataclass(frozen=True)
class ServedRun:
    """What a server answers with for one run. An owner has `answer`, and a relay `rpc_queue`."""

    run: RunId
    heads: Heads
    bans: Bans
    peers: Peers
    scope: Scope
    budget: BufferBudget
    look_up: LookUp
    members_only: bool = False
    answer: AnswerRpc | None = None
    rpc_queue: RpcQueue | None = None


@dataclass(frozen=True)
class _RequestContext:
    """A request that the guard has let in."""

    request: web.Request
    served: ServedRun
    key: str
    hold: Reservation
    bodies: Bodies
    #: Whether it is to a private run, from a key that has not shown itself to be a member.
    is_join: bool = False


_View = Callable[[_RequestContext], Awaitable[web.StreamResponse]]


class Server:
    """A node's HTTPS server. It listens before any run is known, so that a peer can dial back."""

    def __init__(
        self, port: int, acceptor: TlsAcceptor, uploads: Uploads, blocklist: Blocklist
    ) -> None:
        self.port = port
        self.acceptor = acceptor
        self.certificate = acceptor.certificate
        self._uploads = uploads
        self._served_runs: dict[str, ServedRun] = {}
        self._guard = Guard(acceptor.certificate, blocklist)

    @contextmanager
    def serving(self, served: ServedRun) -> Iterator[None]:
        """Outside the block, the run's routes answer 404."""
        self._served_runs[served.run.digest] = served
        try:
            yield
        finally:
            del self._served_runs[served.run.digest]

    def routes(self) -> list[web.RouteDef]:
        run = "/v1/runs/{run}"
        number = f"{{number:{_NUMBER}}}"
        return [
            web.get(f"{run}/head", self._guarded(self._get, public=True)),
            web.post(f"{run}/peers", self._guarded(self._peers, public=True)),
            web.post(f"{run}/calls", self._guarded(self._rpc, public=True, join=True)),
            web.get(f"{run}/calls", self._guarded(self._collect)),
            web.post(f"{run}/calls/{number}", self._guarded(self._reply)),
            web.get(f"{run}/{{rest:.+}}", self._guarded(self._get)),
        ]

    def _guarded(self, view: _View, public: bool = False, join: bool = False) -> Handler:
        """In a public run anyone may use the `public` routes. In a private one, only `join`."""

        async def handle(request: web.Request) -> web.StreamResponse:
            served = self._served_runs.get(request.match_info["run"])
            if served is None:
                raise web.HTTPNotFound
            key, is_join = self._admit(request, served, public, join)
            if key == served.run.signer:
                holding = served.budget.hold()
            else:
                holding = served.budget.hold(key, network_of(request.remote or ""))
            with holding as hold:
                bodies = Bodies(request, hold)
                context = _RequestContext(request, served, key, hold, bodies, is_join)
                try:
                    return await view(context)
                except Unavailable as error:
                    if context.bodies.response.prepared:  # It is too late for a status.
                        raise ConnectionAbortedError from error
                    raise

        return handle

    def _admit(
        self, request: web.Request, served: ServedRun, public: bool, join: bool
    ) -> tuple[str, bool]:
        """The caller's key, and whether it may only ask to join."""
        run, headers = served.run, request.headers
        is_private = not served.heads.is_public
        banned = () if join or (public and not is_private) else served.bans
        authorization = headers.get("Authorization", "")
        key = self._guard.admit(request.remote or "", authorization, run.signer, banned)
        needs_invite = is_private or (served.members_only and not public)
        if key == run.signer or not needs_invite:
            return key, False
        try:
            check_invite(headers.get("Invite", ""), key, run, served.bans.invites_from)
        except Refused:
            if not join:
                raise
            return key, True
        return key, key in served.bans

    async def _get(self, context: _RequestContext) -> web.StreamResponse:
        request = context.request
        target = request.raw_path.split("/", 4)[4]
        address = network_of(request.remote or "")
        async with context.served.look_up(target, context.key, address) as data:
            if data is None and target.startswith("head"):
                return web.Response(status=204)
            return await self._send_whole(context, data)

    async def _peers(self, context: _RequestContext) -> web.StreamResponse:
        peers = context.served.peers
        record = await context.bodies.receive(NodeRecord.LIMIT)
        # A node that still dials private addresses must not be told any by a public peer.
        from_outside = is_public(context.request.remote or "::1")
        if record and (context.served.scope.is_public or not from_outside):
            peers.offer(record, context.key)
        records = peers.to_pass_on(MAX_RECORDS_EXCHANGED)
        return web.Response(body=encode(records))

    async def _rpc(self, context: _RequestContext) -> web.StreamResponse:
        reply = await self._answer(context)
        context.hold.resize(len(reply))
        return await self._send_whole(context, reply)

    async def _answer(self, context: _RequestContext) -> bytes:
        served = context.served
        subnet = subnet_of(context.request.remote)
        if served.rpc_queue is None:
            if served.answer is None:
                raise web.HTTPNotFound
            return await served.answer(await _message_of(context), subnet)
        if not served.rpc_queue.attached:  # Before a slow line has brought the whole message.
            raise Unavailable("the owner is not attached to this relay")
        message = await _message_of(context)
        onward = asyncio.Event()
        async with background(context.bodies.fill(onward)):
            return await served.rpc_queue.call(message, subnet, lambda _: onward.set())

    async def _collect(self, context: _RequestContext) -> web.StreamResponse:
        rpc_queue = self._for_owner(context)
        query = context.request.query
        data: bytes | None
        if "number" in query:
            if not re.fullmatch(_NUMBER, query["number"]):
                raise Refused("malformed", "'number' is not a number")
            numbers = [int(query["number"])]
            data = rpc_queue.fetch(numbers[0])
        else:
            if "hidden" in query and "anew" in query:
                context.served.peers.tunnel_to_owner(rpc_queue.tunnel)
            rpcs = await rpc_queue.collect("anew" in query)
            numbers = [number for number, _, _ in rpcs]
            data = encode(rpcs)
        with _on_the_line(context, rpc_queue, numbers):
            return await self._send_whole(context, data)

    async def _reply(self, context: _RequestContext) -> web.StreamResponse:
        rpc_queue = self._for_owner(context)
        number = int(context.request.match_info["number"])
        if number in rpc_queue:
            with _on_the_line(context, rpc_queue, [number]):
                rpc_queue.reply(number, await context.bodies.receive(MAX_MESSAGE_SIZE))
        return web.Response(status=204)

    def _for_owner(self, context: _RequestContext) -> RpcQueue:
        if context.served.rpc_queue is None:
            raise web.HTTPNotFound
        if context.key != context.served.run.signer:
            raise Refused("wrong-signer", "only the run's owner may collect or answer RPCs")
        return context.served.rpc_queue

    async def _send(self, context: _RequestContext, data: bytes | None) -> web.StreamResponse:
        if data is None:
            raise web.HTTPNotFound
        if len(data) <= _UNPACED_SIZE and not context.bodies.response.prepared:
            return web.Response(body=data)
        is_download = "rest" in context.request.match_info
        ahead = not is_download and len(data) <= SMALL_SIZE
        await context.bodies.send(len(data), self._uploads.paced(data, ahead))
        return context.bodies.response

    async def _send_whole(self, context: _RequestContext, data: bytes | None) -> web.StreamResponse:
        response = await self._send(context, data)
        await context.bodies.flush()
        return response


async def _message_of(context: _RequestContext) -> bytes:
    if not context.is_join:
        return await context.bodies.receive(MAX_MESSAGE_SIZE)
    message = await context.bodies.receive(MAX_JOIN_SIZE)
    check_join(message, context.key, context.served.run)
    return message


@contextmanager
def _on_the_line(
    context: _RequestContext, rpc_queue: RpcQueue, numbers: list[int]
) -> Iterator[None]:
    """The RPCs last for as long as the block's transfer moves, and fail with it."""
    context.bodies.on_moved = lambda _: rpc_queue.moved(numbers)
    try:
        yield
    except BaseException:
        for number in numbers:
            rpc_queue.fail(number, "the line to the owner broke")
        raise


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
    def accept() -> asyncio.Protocol:
        return cast(web.Server, runner.server)()

    with endpoint.listening() as sockets, ExitStack() as listeners:
        tls_context, certificate = new_certificate(home)
        acceptor = TlsAcceptor(tls_context, certificate, accept)
        server = Server(sockets[0].getsockname()[1], acceptor, uploads, blocklist)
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
            for socket in sockets:
                listeners.callback((await acceptor.listen(socket)).close)
            yield server
        finally:
            listeners.close()
            await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
