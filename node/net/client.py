"""HTTPS requests to peers: pinned, bounded in size, and given up on when they stall."""

import asyncio
import base64
import logging
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

import aiohttp
from aiohttp.abc import AbstractStreamWriter

from node.errors import Busy, Refused, Unavailable
from node.nat.connector import LinkConnector
from node.nat.hole_puncher import HolePuncher
from node.net.bodies import FILLED, FILLER
from node.net.peers import MAX_PEERS, Peer, Peers
from node.net.progress import SMALL_SIZE, Moved, TransferProgress, keep_alive, unheeded, watching
from node.net.uploads import Uploads
from node.protocol.envelope import Key
from node.protocol.fields import KiB, short
from node.protocol.peer import NodeRecord, Pass
from node.runtime.addresses import Scope, resolve

# A handshake takes two round trips, and each takes seconds on a line that is full.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10.0)
# Longer than between two heartbeats, which would otherwise each cost a TLS handshake.
_KEEP_SECONDS = 30.0
_NO_LINGERING = struct.pack("ii", 1, 0)

log = logging.getLogger(__name__)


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
class _Path:
    """One way to a peer: by a host in its record, or else by a link."""

    session: aiohttp.ClientSession
    url: str
    host: str = ""
    ip: str = ""


class Client:
    """Without `hole_puncher` it asks only the peers that it can dial."""

    def __init__(
        self,
        key: Key,
        dialling: aiohttp.ClientSession,
        linking: aiohttp.ClientSession,
        hole_puncher: HolePuncher | None,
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
        self._hole_puncher = hole_puncher
        self._line = lru_cache(2 * MAX_PEERS)(self._new_line)

    def show_invite(self, invite: bytes | None) -> None:
        """With every request from now on, for a run that is served to its members only."""
        self._invite = invite

    def may_reach(self, peer: Peer) -> bool:
        hole_puncher, record = self._hole_puncher, peer.record
        return bool(
            record.body.hosts or (hole_puncher and hole_puncher.may_reach(record, peer.is_needed))
        )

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
        line = self._line(peer.record.body)
        headers = dict(line.headers)
        if self._invite:
            headers["Invite"] = base64.b64encode(self._invite).decode()

        async def send(route: _Path) -> bytes | None:
            async with watching(on_moved) as progress:
                upload = _Upload(body, self._uploads, progress, wait) if body else None
                progress.allow(0 if upload else wait)
                try:
                    async with route.session.request(
                        "GET" if body is None else "POST",
                        f"{route.url}/v1/{path}",
                        data=upload,
                        headers=headers,
                        ssl=line.pin,
                        timeout=_TIMEOUT,
                        allow_redirects=False,
                    ) as response:
                        if route.ip:
                            line.hosts.sort(key=route.host.__ne__)
                            self._scope.met(route.ip)
                        answer = await _read(response, limit, progress)
                        self.received += len(answer or b"")
                        return answer
                finally:
                    if upload:
                        upload.abandon()

        cause = "it has no address that may be dialled from here"
        async with aclosing(self._routes(peer, line.hosts)) as routes:
            async for route in routes:
                try:
                    return await send(route)
                except aiohttp.ServerFingerprintMismatch:
                    cause = "its certificate is not the one in its record"
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError):
                    cause = f"cannot connect to {route.url.partition('//')[2]}"
                except (aiohttp.ClientError, TimeoutError) as error:
                    cause = str(error) or "it stalled"
                    break
        raise Unavailable(f"peer {short(peer.key)}: {cause}")

    async def _routes(self, peer: Peer, hosts: list[str]) -> AsyncGenerator[_Path, None]:
        """Names are resolved here, so that what is judged is what is dialled."""
        record, hole_puncher = peer.record, self._hole_puncher
        if not (hole_puncher and hole_puncher.link_to(record)):
            for host in list(hosts):
                for ip in filter(self._scope.allows, await resolve(host)):
                    authority = f"[{ip}]" if ":" in ip else ip
                    yield _Path(self._dialling, f"https://{authority}:{record.body.port}", host, ip)
        if hole_puncher and (record.body.rendezvous or hole_puncher.link_to(record)):
            try:
                link = await hole_puncher.reach(record, peer.is_needed)
            except Unavailable as error:
                raise Unavailable(f"peer {short(peer.key)}: {error}") from error
            yield _Path(self._linking, cast(LinkConnector, self._linking.connector).url_of(link))

    def _new_line(self, record: NodeRecord) -> _ServerState:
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
    chunks, size = [], 0
    async for chunk in response.content.iter_any():
        if not size and FILLED in response.headers and not (chunk := chunk.lstrip(FILLER)):
            progress.moved(0)
            continue
        progress.allow(0)
        progress.moved(len(chunk))
        chunks.append(chunk)
        size = size + len(chunk)
        if size > limit:
            raise Refused("oversized", f"an answer of more than {limit} bytes")
    return b"".join(chunks)


@asynccontextmanager
async def open_client(
    key: Key, uploads: Uploads, scope: Scope | None = None, hole_puncher: HolePuncher | None = None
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
        keepalive_timeout=_KEEP_SECONDS,
        socket_factory=lambda found: keep_alive(socket.socket(*found[:3])),
    )
    async with (
        new_session(connector=direct) as dialling,
        new_session(connector=LinkConnector(_KEEP_SECONDS)) as linking,
    ):
        yield Client(key, dialling, linking, hole_puncher, uploads, scope or Scope())
