"""Meetings: how a node gets a link to a peer that it cannot dial, and gives one when it is asked.

The asker sends a signed `PunchRequest` through one of the peer's introducers. If the asker can be
dialled, the peer connects to it. Otherwise both punch. The introducer carries only the two records.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from node.bounded import keep_newest
from node.errors import Busy, Refused, Unavailable
from node.nat.handshake import HANDSHAKE_SECONDS, TlsAcceptor, connect_reverse, pin
from node.nat.link import Connection, Link
from node.nat.pairs import BUSY_SECONDS, UNPUNCHABLE_SECONDS, LinkTable, PunchBackoff
from node.nat.punching import binding_request, punch
from node.net.blocklist import Blocklist
from node.net.limits import RateLimit, network_of
from node.protocol.envelope import NO_RUN, Key, Signed, verify
from node.protocol.fields import short
from node.protocol.hole_punch import PunchReply, PunchRequest
from node.protocol.peer import Address, DhtServer, NodeRecord
from node.runtime.addresses import Scope, version_of

#: Twice a download's neighbours. An owner behind NAT serves a link to each of its members.
MAX_ASKED, MAX_SERVED = 32, 256
# Meetings a second and at once: of its own, from one network, and from all.
_OWN, _FROM_ONE, _FROM_ALL = (1.0, 32), (0.2, 16), (2.0, 64)
_MAX_ANSWERED = 4096

#: Takes a `PunchRequest` to an introducer, and brings back the reply if there is one.
Introduce = Callable[[DhtServer, bytes], Awaitable[bytes | None]]

log = logging.getLogger(__name__)


class _Unpunchable(Unavailable):
    """Both ends tried, and the routers did not let them through."""


class HolePuncher:
    """`open_hosts` gives the addresses at which this node's `https_port` can be dialled."""

    def __init__(
        self,
        key: Key,
        acceptor: TlsAcceptor,
        https_port: int,
        open_hosts: Callable[[], Collection[str]],
        introduce: Introduce,
        scope: Scope,
        blocklist: Blocklist,
    ) -> None:
        self.asked, self.served = LinkTable(MAX_ASKED), LinkTable(MAX_SERVED)
        self.pauses = PunchBackoff()
        self._key = key
        self._acceptor = acceptor
        self._https_port = https_port
        self._open_hosts = open_hosts
        self._introduce = introduce
        self._scope = scope
        self._blocklist = blocklist
        self._limits = [RateLimit(rate, burst=most) for rate, most in (_OWN, _FROM_ONE, _FROM_ALL)]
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
        if not record.body.rendezvous or self.pauses.holds(record.signer, record.body.sequence):
            return False
        return is_needed or self.asked.has_room(len(self._asking))

    async def reach(self, record: Signed[NodeRecord], is_needed: bool = False) -> Link:
        """A meeting goes on when its caller gives up, so that the next one finds the link."""
        cause, key = None, record.signer
        if not self.link_to(record) and self.may_reach(record, is_needed):
            if key not in self._asking:
                self._asking[key] = self._start(self._ask(record))
            cause = await asyncio.shield(self._asking[key])
        if link := self.link_to(record):
            return link
        raise Unavailable(cause or "no meeting with it has worked")

    async def answer(self, raw: bytes, rendezvous: Sequence[DhtServer]) -> bytes:
        """The reply to a `PunchRequest` that came through the peer which has these addresses."""
        meeting = verify(raw, PunchRequest)
        try:
            reply = PunchReply(meeting.digest, await self._accept(meeting, rendezvous))
        except (Refused, Unavailable) as error:
            log.debug("declined a meeting with %s: %s", short(meeting.signer), error)
            reason = error.reason if isinstance(error, Refused) else "busy"
            reply = PunchReply(meeting.digest, refusal=reason)
        return self._key.sign(reply).raw

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _ask(self, record: Signed[NodeRecord]) -> str | None:
        """Why there is no link, if there is none."""
        key, cause, hopeless = record.signer, "it names no introducer that may be dialled", set()
        dialled = {version_of(host) for host in self._open_hosts()}
        usable = [each for each in record.body.rendezvous if self._may_dial(each.ip)]
        try:
            for server in sorted(usable, key=lambda s: (s.version not in dialled, -s.version)):
                try:
                    if server.version not in hopeless:
                        self._keep(self.asked, key, Link(await self._meet(record, server)))
                        self._certificates[key] = record.body.certificate
                        keep_newest(self._certificates, _MAX_ANSWERED)
                        return None
                except _Unpunchable as error:
                    cause = str(error)
                    hopeless.add(server.version)
                except (Unavailable, Refused) as error:
                    cause = cause if hopeless else str(error)
        finally:
            del self._asking[key]
        seconds = UNPUNCHABLE_SECONDS if hopeless else BUSY_SECONDS
        self.pauses.failed(key, record.body.sequence, seconds)
        log.log(logging.INFO if hopeless else logging.DEBUG, "no link to %s: %s", short(key), cause)
        return cause

    async def _meet(self, record: Signed[NodeRecord], server: DhtServer) -> Connection:
        self._limits[0].spend("")
        sight, key = await binding_request(server), record.signer
        port = self._https_port if sight.seen.ip in self._open_hosts() else None
        request = PunchRequest(
            key, secrets.token_hex(32), sight.seen, self._acceptor.certificate, port
        )
        with self._acceptor.expecting(key) as arrival:
            meeting = self._key.sign(request)
            raw = await self._introduce(server, meeting.raw)
            if not raw:
                raise Unavailable("its introducer cannot reach it")
            reply = verify(raw, PunchReply, NO_RUN, key).body
            if reply.refusal or reply.meeting != meeting.digest:
                raise Unavailable(f"it declined to meet: {reply.refusal or 'another meeting'}")
            try:
                if port:
                    async with asyncio.timeout(HANDSHAKE_SECONDS):
                        return await arrival
                far = reply.seen
                if not far or far.version != server.version or not self._may_dial(far.ip):
                    raise Unavailable("it has no address that may be dialled from here")
                return await pin(await punch(sight.own.port, far), record.body.certificate)
            except OSError as error:
                cause = "it did not dial back" if port else "the routers let no connection through"
                raise _Unpunchable(cause) from error

    async def _accept(
        self, meeting: Signed[PunchRequest], rendezvous: Sequence[DhtServer]
    ) -> Address | None:
        key, far, port = meeting.signer, meeting.body.seen, meeting.body.https_port
        if meeting.body.to != self._key.public or meeting.digest in self._answered:
            raise Refused("replayed", "it is for another node, or was answered before")
        if key in self._blocklist.keys or not self._may_dial(far.ip):
            raise Refused("blocked", "this node does not dial that peer")
        self._limits[1].spend(network_of(far.ip))
        self._limits[2].spend("")
        self._answered[meeting.digest] = None
        keep_newest(self._answered, _MAX_ANSWERED)
        if key not in self.served.links and not self.served.has_room():
            raise Busy("every place is taken")
        if port:
            knocking = connect_reverse(Address(far.ip, port), meeting.body.certificate, self._key)
            self._start(self._serve(key, knocking))
            return None
        server = next((s for s in rendezvous if s.version == far.version), None)
        if not server:
            raise Refused("no-address", f"this node has no IPv{far.version}")
        sight = await binding_request(server)

        async def punching() -> Connection:
            return await self._acceptor.secure(await punch(sight.own.port, far))

        self._start(self._serve(key, punching()))
        return sight.seen

    async def _serve(self, key: str, connecting: Awaitable[Connection]) -> None:
        with suppress(OSError):
            return self._keep(self.served, key, Link(await connecting, self._acceptor.accept))
        # The same routers are in the way when it is this node that asks.
        return self.pauses.failed(key, None, UNPUNCHABLE_SECONDS)

    def _keep(self, places: LinkTable, key: str, link: Link) -> None:
        places.put(key, link)
        self.pauses.worked(key)
        self._start(link.run()).add_done_callback(lambda _: places.remove(key, link))

    def _may_dial(self, ip: str) -> bool:
        return self._scope.allows(ip) and not self._blocklist.has_address(ip)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
