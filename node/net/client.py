"""HTTPS requests to peers: pinned, bounded in size, and given up on when they stall."""

import asyncio
import base64
import logging
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol

import aiohttp
from aiohttp.abc import AbstractStreamWriter

from node.errors import Busy, Refused, Unavailable
from node.net.bodies import FILLED, FILLER
from node.net.peers import MAX_PEERS, Peer, Peers
from node.net.progress import SMALL_SIZE, Moved, TransferProgress, keep_alive, unheeded, watching
from node.net.uploads import Uploads
from node.protocol.envelope import Key, Signed
from node.protocol.fields import KiB, short
from node.protocol.peer import NodeRecord, Pass
from node.runtime.addresses import Scope, resolve

# A handshake takes two round trips, and each takes seconds on a line that is full.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10.0)
#: Longer than between two heartbeats, which would otherwise each cost a TLS handshake.
KEEP_SECONDS = 30.0
_NO_LINGERING = struct.pack("ii", 1, 0)

log = logging.getLogger(__name__)


class Links(Protocol):
    """Connections to peers that cannot be dialled. `node.nat` makes them."""

    @property
    def connector(self) -> aiohttp.BaseConnector:
        """It connects to the URLs that `reach` gives."""

    def has_link(self, record: Signed[NodeRecord]) -> bool: ...

    def may_reach(self, record: Signed[NodeRecord], is_needed: bool) -> bool:
        """Whether `reach` is worth a try."""

    async def reach(self, record: Signed[NodeRecord], is_needed: bool) -> str:
        """The URL of the peer's server, over a link. Raises `Unavailable` if none can be made."""


class PeerClient(Protocol):
    """How requests get to the peers of one run: `RunClient`, or a simulated network."""

    async def ask(
        self,
        peer: Peer,
        path: str,
        limit: int,
        body: bytes | None = None,
        wait: float = 0,
        on_moved: Moved = unheeded,
    ) -> bytes | None:
        """As `Client.request`. It tells `Peers` that the peer `succeeded` or `failed`.

        It raises only `Unavailable`. `Busy` is one, but does not count as a failure.
        """

    def drop(self, peer: Peer, refusal: Refused) -> Unavailable:
        """Have `Peers` drop a peer that broke a rule. Returns the error for the caller to raise."""


@dataclass
class _ServerState:
    """What is reused between requests to one server. aiohttp pools by the pin's identity."""

    hosts: list[str]
    pin: aiohttp.Fingerprint
    headers: dict[str, str]


class _Upload(aiohttp.Payload):
    """A request's body. Only a payload gets to see the connection that it goes out on."""

    def __init__(
        self, body: bytes, uploads: Uploads, progress: TransferProgress, wait: float
    ) -> None:
        super().__init__(body, content_type="application/octet-stream")
        self._size = len(body)
        self._uploads = uploads
        self._progress = progress
        self._wait = wait
        self._transport: asyncio.Transport | None = None
        self._socket: socket.socket | None = None

    async def write(self, writer: AbstractStreamWriter) -> None:
        self._transport = getattr(writer, "transport", None)
        if self._transport and not self._transport.is_closing():
            self._socket = self._transport.get_extra_info("socket")
        chunks = self._uploads.paced(self._value, ahead=len(self._value) <= SMALL_SIZE)
        await self._progress.send(chunks, writer.write, self._transport)
        self._progress.allow(self._wait)

    def abandon(self) -> None:
        """A connection that is merely closed goes on sending what its buffers hold."""
        if self._transport and self._socket and self._transport.is_closing():
            with suppress(OSError):  # asyncio ignores `abort` once aiohttp has called `close`.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGERING)
                self._socket.shutdown(socket.SHUT_RDWR)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("a body is not text")


@dataclass(frozen=True)
class _Way:
    """One way to a peer: by a host in its record, or else by a link."""

    session: aiohttp.ClientSession
    url: str
    host: str = ""
    ip: str = ""


class Client:
    """A node's HTTPS client. Without `links` it asks only the peers that it can dial."""

    def __init__(
        self,
        key: Key,
        dialling: aiohttp.ClientSession,
        linking: aiohttp.ClientSession | None,
        links: Links | None,
        uploads: Uploads,
        scope: Scope,
    ) -> None:
        self._invite: bytes | None = None
        self.received = 0
        self._uploads = uploads
        self._scope = scope
        self._key = key
        self._dialling = dialling
        self._linking = linking
        self._links = links
        self._state_of = lru_cache(2 * MAX_PEERS)(self._new_state)

    def show_invite(self, invite: bytes | None) -> None:
        """With every request from now on, for a run that is served to its members only."""
        self._invite = invite

    def may_reach(self, peer: Peer) -> bool:
        if peer.record.body.hosts:
            return True
        return self._links is not None and self._links.may_reach(peer.record, peer.is_needed)

    async def request(
        self,
        peer: Peer,
        path: str,
        limit: int,
        body: bytes | None = None,
        wait: float = 0,
        on_moved: Moved = unheeded,
    ) -> bytes | None:
        """GET, or POST if there is a body. None if the peer has nothing to give.

        `limit` is the most bytes that the answer may have, and `wait` how long the peer may hold
        the request before it answers. `on_moved` hears of the bytes in both directions.
        """
        server = self._state_of(peer.record.body)
        headers = dict(server.headers)
        if self._invite:
            headers["Invite"] = base64.b64encode(self._invite).decode()

        async def send(way: _Way) -> bytes | None:
            async with watching(on_moved) as progress:
                upload = _Upload(body, self._uploads, progress, wait) if body else None
                progress.allow(0 if upload else wait)
                try:
                    async with way.session.request(
                        "GET" if body is None else "POST",
                        f"{way.url}/v1/{path}",
                        data=upload,
                        headers=headers,
                        ssl=server.pin,
                        timeout=_TIMEOUT,
                        allow_redirects=False,
                    ) as response:
                        if way.ip:
                            server.hosts.sort(key=lambda host: host != way.host)
                            self._scope.met(way.ip)
                        answer = await _read(response, limit, progress)
                        self.received += len(answer or b"")
                        return answer
                finally:
                    if upload:
                        upload.abandon()

        cause = "it has no address that may be dialled from here"
        async with aclosing(self._ways(peer, server.hosts)) as ways:
            async for way in ways:
                try:
                    return await send(way)
                except aiohttp.ServerFingerprintMismatch:
                    cause = "its certificate is not the one in its record"
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError):
                    cause = f"cannot connect to {way.url.partition('//')[2]}"
                except (aiohttp.ClientError, TimeoutError) as error:
                    cause = str(error) or "it stalled"
                    break
        raise Unavailable(f"peer {short(peer.key)}: {cause}")

    async def _ways(self, peer: Peer, hosts: list[str]) -> AsyncGenerator[_Way, None]:
        """Names are resolved here, so that what is judged is what is dialled."""
        record, links = peer.record, self._links
        if not (links and links.has_link(record)):
            for host in list(hosts):
                for ip in filter(self._scope.allows, await resolve(host)):
                    authority = f"[{ip}]" if ":" in ip else ip
                    yield _Way(self._dialling, f"https://{authority}:{record.body.port}", host, ip)
        if links and self._linking and (record.body.rendezvous or links.has_link(record)):
            try:
                url = await links.reach(record, peer.is_needed)
            except Unavailable as error:
                raise Unavailable(f"peer {short(peer.key)}: {error}") from error
            yield _Way(self._linking, url)

    def _new_state(self, record: NodeRecord) -> _ServerState:
        token = base64.b64encode(self._key.sign(Pass(record.certificate)).raw).decode()
        pin = aiohttp.Fingerprint(bytes.fromhex(record.certificate))
        return _ServerState(list(record.hosts), pin, {"Authorization": f"Pass {token}"})


class RunClient:
    """Requests under one run's routes, which keep note of how each peer behaves."""

    def __init__(self, client: Client, run_id: str, peers: Peers) -> None:
        self._client = client
        self._run_id = run_id
        self._peers = peers

    async def ask(
        self,
        peer: Peer,
        path: str,
        limit: int,
        body: bytes | None = None,
        wait: float = 0,
        on_moved: Moved = unheeded,
    ) -> bytes | None:
        """As `Client.request`, but a peer that breaks a rule is dropped."""
        try:
            if peer.tunnel:
                answer = await peer.tunnel(path, body, on_moved)
            else:
                async with _unless_it_moves(peer):
                    answer = await self._client.request(
                        peer, f"runs/{self._run_id}/{path}", limit, body, wait, on_moved
                    )
        except Busy:
            raise
        except Unavailable:
            self._peers.failed(peer)
            raise
        except Refused as refusal:
            raise self.drop(peer, refusal) from refusal
        self._peers.succeeded(peer)
        return answer

    def drop(self, peer: Peer, refusal: Refused) -> Unavailable:
        log.warning("dropped peer %s: %s", short(peer.key), refusal)
        self._peers.drop(peer)
        return Unavailable(f"peer {short(peer.key)}: {refusal}")


@asynccontextmanager
async def _unless_it_moves(peer: Peer) -> AsyncIterator[None]:
    def give_up() -> None:
        if not timeout.expired():
            timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            peer.on_moved_away.add(give_up)
            yield
    except TimeoutError:
        raise Unavailable(f"peer {short(peer.key)}: it has a new address") from None
    finally:
        peer.on_moved_away.discard(give_up)


async def _read(
    response: aiohttp.ClientResponse, limit: int, progress: TransferProgress
) -> bytes | None:
    if response.status in (204, 404):
        return None
    if response.status != 200:
        text = (await response.content.read(400)).decode(errors="replace")
        if response.status in (409, 429):
            raise Busy(text)
        raise aiohttp.ClientError(f"HTTP {response.status} {text}")
    chunks: list[bytes] = []
    size = 0
    async for chunk in response.content.iter_any():
        if not size and FILLED in response.headers:
            chunk = chunk.lstrip(FILLER)
            if not chunk:
                progress.moved(0)
                continue
        progress.allow(0)
        progress.moved(len(chunk))
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise Refused("oversized", f"an answer of more than {limit} bytes")
    return b"".join(chunks)


@asynccontextmanager
async def open_client(
    key: Key, uploads: Uploads, scope: Scope | None = None, links: Links | None = None
) -> AsyncIterator[Client]:
    new_session = partial(
        aiohttp.ClientSession,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=1024 * KiB,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    )
    direct = aiohttp.TCPConnector(
        limit=0,
        keepalive_timeout=KEEP_SECONDS,
        socket_factory=lambda found: keep_alive(socket.socket(*found[:3])),
    )
    async with AsyncExitStack() as stack:
        dialling = await stack.enter_async_context(new_session(connector=direct))
        linking = None
        if links:
            linking = await stack.enter_async_context(new_session(connector=links.connector))
        yield Client(key, dialling, linking, links, uploads, scope or Scope())
