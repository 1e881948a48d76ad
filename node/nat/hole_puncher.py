"""Hole punches: how a node gets a link to a peer that it cannot dial, and gives one when asked.

The asker sends a signed `PunchRequest` through one of the peer's rendezvous servers. If the asker
can be dialled, the peer connects to it. Otherwise both punch. The server carries only two records.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from typing import Any

from node.bounded import keep_newest
from node.errors import Busy, Refused, Unavailable
from node.nat.handshake import HANDSHAKE_SECONDS, LinkAcceptor, connect_reverse, pin
from node.nat.link import Connection, Link
from node.nat.pairs import BUSY_SECONDS, UNPUNCHABLE_SECONDS, LinkTable, PunchBackoff
from node.nat.punching import binding_request, punch
from node.net.blocklist import Blocklist
from node.net.limits import RateLimit, network_of
from node.net.server import Server
from node.protocol.envelope import NO_RUN, Key, Signed, verify
from node.protocol.fields import short
from node.protocol.hole_punch import PunchReply, PunchRequest
from node.protocol.peer import Address, DhtServer, NodeRecord
from node.runtime.addresses import Scope, version_of

#: Twice a download's neighbours.
MAX_ASKED = 32
#: An owner behind NAT serves a link to each of its members.
MAX_SERVED = 256
_MAX_ANSWERED = 4096

#: Takes a `PunchRequest` to a rendezvous server, and brings back the reply if there is one.
RequestPunch = Callable[[DhtServer, bytes], Awaitable[bytes | None]]

log = logging.getLogger(__name__)


class _Unpunchable(Unavailable):
    """Both ends tried, and the routers did not let them through."""


class HolePuncher:
    """Makes and keeps a node's links: those that it has `asked` for, and those that it `served`.

    `open_hosts` gives the addresses at which the node's `server` can be dialled, and `outer_port`
    the port there for one of its own.
    """

    def __init__(
        self,
        key: Key,
        server: Server,
        open_hosts: Callable[[], Collection[str]],
        request_punch: RequestPunch,
        scope: Scope,
        blocklist: Blocklist,
        outer_port: Callable[[int], int] = lambda own: own,
    ) -> None:
        self.asked = LinkTable(MAX_ASKED)
        self.served = LinkTable(MAX_SERVED)
        self.backoff = PunchBackoff()
        self.acceptor = LinkAcceptor(server.acceptor)
        self._key = key
        self._server = server
        self._open_hosts = open_hosts
        self._outer_port = outer_port
        self._request_punch = request_punch
        self._scope = scope
        self._blocklist = blocklist
        self._own_limit = RateLimit(1.0, burst=32)
        self._network_limit = RateLimit(0.2, burst=16)
        self._total_limit = RateLimit(2.0, burst=64)
        self._certificates: dict[str, str] = {}
        self._asking: dict[str, asyncio.Task[str | None]] = {}
        self._answered: dict[str, None] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def link_to(self, record: Signed[NodeRecord]) -> Link | None:
        """A link to the process before a restart would refuse our pass."""
        is_current = self._certificates.get(record.signer) == record.body.certificate
        return self.asked.links.get(record.signer) if is_current else None

    def may_reach(self, record: Signed[NodeRecord], is_needed: bool = False) -> bool:
        """Whether `reach` is worth a try. A peer that `is_needed` takes another's place."""
        if self.link_to(record) or record.signer in self._asking:
            return True
        if not record.body.rendezvous or self.backoff.holds(record.signer, record.body.sequence):
            return False
        return is_needed or self.asked.has_room(len(self._asking))

    async def reach(self, record: Signed[NodeRecord], is_needed: bool = False) -> Link:
        """A hole punch goes on when its caller gives up, so that the next one finds the link."""
        key = record.signer
        cause = None
        if not self.link_to(record) and self.may_reach(record, is_needed):
            if key not in self._asking:
                self._asking[key] = self._start(self._ask(record))
            cause = await asyncio.shield(self._asking[key])
        if link := self.link_to(record):
            return link
        raise Unavailable(cause or "no hole punch to it has worked")

    async def answer(self, raw: bytes, rendezvous: Sequence[DhtServer]) -> bytes:
        """The reply to a `PunchRequest` that came through the peer which has these addresses."""
        request = verify(raw, PunchRequest)
        try:
            reply = PunchReply(request.digest, await self._accept(request, rendezvous))
        except (Refused, Unavailable) as error:
            log.debug("declined a hole punch to %s: %s", short(request.signer), error)
            reason = error.reason if isinstance(error, Refused) else "busy"
            reply = PunchReply(request.digest, refusal=reason)
        return self._key.sign(reply).raw

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _ask(self, record: Signed[NodeRecord]) -> str | None:
        """Why there is no link, if there is none."""
        key = record.signer
        cause = "it names no rendezvous server that may be dialled"
        hopeless: set[int] = set()
        dialled = {version_of(host) for host in self._open_hosts()}
        usable = [each for each in record.body.rendezvous if self._may_dial(each.ip)]
        usable.sort(key=lambda server: (server.version not in dialled, -server.version))
        try:
            for server in usable:
                if server.version in hopeless:
                    continue
                try:
                    connection = await self._connect(record, server)
                except _Unpunchable as error:
                    cause = str(error)
                    hopeless.add(server.version)
                except (Unavailable, Refused) as error:
                    if not hopeless:
                        cause = str(error)
                else:
                    self._keep(self.asked, key, Link(connection))
                    self._certificates[key] = record.body.certificate
                    keep_newest(self._certificates, _MAX_ANSWERED)
                    return None
        finally:
            del self._asking[key]
        seconds = UNPUNCHABLE_SECONDS if hopeless else BUSY_SECONDS
        self.backoff.failed(key, record.body.sequence, seconds)
        log.log(logging.INFO if hopeless else logging.DEBUG, "no link to %s: %s", short(key), cause)
        return cause

    async def _connect(self, record: Signed[NodeRecord], server: DhtServer) -> Connection:
        self._own_limit.spend("")
        key = record.signer
        observed = await binding_request(server)
        is_open = observed.seen.ip in self._open_hosts()
        port = self._outer_port(self._server.port) if is_open else None
        nonce = secrets.token_hex(32)
        body = PunchRequest(key, nonce, observed.seen, self._server.certificate, port)
        with self.acceptor.expecting(key) as arrival:
            request = self._key.sign(body)
            raw = await self._request_punch(server, request.raw)
            if not raw:
                raise Unavailable("its rendezvous server cannot reach it")
            reply = verify(raw, PunchReply, NO_RUN, key).body
            if reply.refusal or reply.request != request.digest:
                reason = reply.refusal or "the reply is to another request"
                raise Unavailable(f"it declined the hole punch: {reason}")
            try:
                if port:
                    async with asyncio.timeout(HANDSHAKE_SECONDS):
                        return await arrival
                far = reply.seen
                if not far or far.version != server.version or not self._may_dial(far.ip):
                    raise Unavailable("it has no address that may be dialled from here")
                return await pin(await punch(observed.own.port, far), record.body.certificate)
            except OSError as error:
                cause = "it did not dial back" if port else "the routers let no connection through"
                raise _Unpunchable(cause) from error

    async def _accept(
        self, request: Signed[PunchRequest], rendezvous: Sequence[DhtServer]
    ) -> Address | None:
        """Start this end's part. Returns the address to punch towards, if both ends must."""
        key, body = request.signer, request.body
        far = body.seen
        if body.to != self._key.public or request.digest in self._answered:
            raise Refused("replayed", "it is for another node, or was answered before")
        if key in self._blocklist.keys or not self._may_dial(far.ip):
            raise Refused("blocked", "this node does not dial that peer")
        self._network_limit.spend(network_of(far.ip))
        self._total_limit.spend("")
        self._answered[request.digest] = None
        keep_newest(self._answered, _MAX_ANSWERED)
        if key not in self.served.links and not self.served.has_room():
            raise Busy("every place is taken")
        if body.https_port:
            address = Address(far.ip, body.https_port)
            self._start(self._serve(key, connect_reverse(address, body.certificate, self._key)))
            return None
        server = next((each for each in rendezvous if each.version == far.version), None)
        if not server:
            raise Refused("no-address", f"this node has no IPv{far.version}")
        observed = await binding_request(server)

        async def punching() -> Connection:
            return await self.acceptor.secure(await punch(observed.own.port, far))

        self._start(self._serve(key, punching()))
        return observed.seen

    async def _serve(self, key: str, connecting: Awaitable[Connection]) -> None:
        try:
            link = Link(await connecting, self._server.acceptor.accept)
        except OSError:
            # The same routers are in the way when it is this node that asks.
            self.backoff.failed(key, None, UNPUNCHABLE_SECONDS)
        else:
            self._keep(self.served, key, link)

    def _keep(self, table: LinkTable, key: str, link: Link) -> None:
        table.put(key, link)
        self.backoff.worked(key)
        self._start(link.run()).add_done_callback(lambda _: table.remove(key, link))

    def _may_dial(self, ip: str) -> bool:
        return self._scope.allows(ip) and not self._blocklist.has_address(ip)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
