"""HTTPS requests to peers: pinned, bounded in size and in time."""

import asyncio
import base64
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache

import aiohttp

from node.errors import Busy, Refused, Unavailable
from node.net.peers import MAX_PEERS, Peer, Peers
from node.net.uploads import Uploads
from node.protocol.envelope import Key
from node.protocol.fields import KiB, short
from node.protocol.peer import NodeRecord, Pass
from node.runtime.addresses import Scope

_CONNECT_SECONDS = 5.0
_SILENCE_SECONDS = 20.0
# Longer than between two heartbeats, which would otherwise each cost a TLS handshake.
_KEEP_SECONDS = 30.0
# A peer that trickles bytes is given up on, like one that sends none.
_SLOWEST_RATE = 32 * KiB

log = logging.getLogger(__name__)


@dataclass
class _Line:
    """What is reused between requests to one server. aiohttp pools by the pin's identity."""

    hosts: list[str]
    pin: aiohttp.Fingerprint
    headers: dict[str, str]


class Client:
    def __init__(
        self, key: Key, session: aiohttp.ClientSession, uploads: Uploads, scope: Scope
    ) -> None:
        self._invite: bytes | None = None
        self.received = 0
        self._uploads = uploads
        self._scope = scope
        self._key = key
        self._session = session
        self._line = lru_cache(2 * MAX_PEERS)(self._new_line)

    def show_invite(self, invite: bytes | None) -> None:
        """With every request from now on, for a run that is served to its members only."""
        self._invite = invite

    async def request(
        self, peer: Peer, path: str, limit: int, body: bytes | None = None, wait: float = 0
    ) -> bytes | None:
        """GET, or POST if there is a body. None if the peer has nothing to give.

        `limit` is the most bytes that the answer may have, and `wait` how long the peer may hold
        the request before it answers.
        """
        record = peer.record.body
        line = self._line(record)
        silence = wait + _SILENCE_SECONDS
        timeout = aiohttp.ClientTimeout(
            total=silence + (limit + len(body or b"")) / _SLOWEST_RATE,
            sock_connect=_CONNECT_SECONDS,
            sock_read=silence,
        )
        headers = dict(line.headers)
        if self._invite:
            headers["Invite"] = base64.b64encode(self._invite).decode()
        if body:
            headers["Content-Length"] = str(len(body))
        cause = "it has no address that may be dialled from here"
        async for host, ip in self._addresses(line.hosts):
            authority = f"[{ip}]" if ":" in ip else ip
            try:
                async with self._session.request(
                    "GET" if body is None else "POST",
                    f"https://{authority}:{record.port}/v1/{path}",
                    data=self._uploads.paced(body) if body else None,
                    headers=headers,
                    ssl=line.pin,
                    timeout=timeout,
                    allow_redirects=False,
                ) as response:
                    line.hosts.sort(key=host.__ne__)
                    self._scope.met(ip)
                    answer = await _read(response, limit)
                    self.received += len(answer or b"")
                    return answer
            except aiohttp.ServerFingerprintMismatch:
                cause = "its certificate is not the one in its record"
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError):
                cause = f"cannot connect to {authority}:{record.port}"
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = str(error) or "it stalled"
                break
        raise Unavailable(f"peer {short(peer.key)}: {cause}")

    async def _addresses(self, hosts: list[str]) -> AsyncIterator[tuple[str, str]]:
        """Names are resolved here, so that what is judged is what is dialled."""
        for host in list(hosts):
            try:
                ips = [str(ipaddress.ip_address(host))]
            except ValueError:
                ips = await _resolve(host)
            for ip in filter(self._scope.allows, ips):
                yield host, ip

    def _new_line(self, record: NodeRecord) -> _Line:
        token = base64.b64encode(self._key.sign(Pass(record.certificate)).raw).decode()
        pin = aiohttp.Fingerprint(bytes.fromhex(record.certificate))
        return _Line(list(record.hosts), pin, {"Authorization": f"Pass {token}"})


class RunClient:
    """Requests under one run's routes, which keep note of how each peer behaves."""

    def __init__(self, client: Client, run_id: str, peers: Peers) -> None:
        self._client = client
        self._run_id = run_id
        self._peers = peers

    async def ask(
        self, peer: Peer, path: str, limit: int, body: bytes | None = None, wait: float = 0
    ) -> bytes | None:
        """As `Client.request`, but a peer that breaks a rule is dropped."""
        try:
            if peer.tunnel:
                answer = await peer.tunnel(path, body)
            else:
                answer = await self._client.request(
                    peer, f"runs/{self._run_id}/{path}", limit, body, wait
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


async def _resolve(name: str) -> list[str]:
    with suppress(OSError, UnicodeError):
        found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return [str(each[4][0]) for each in found[:4]]
    return []


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytes | None:
    if response.status in (204, 404):
        return None
    if response.status != 200:
        text = (await response.content.read(400)).decode(errors="replace")
        if response.status in (409, 429):
            raise Busy(text)
        raise aiohttp.ClientError(f"HTTP {response.status} {text}")
    chunks, size = [], 0
    async for chunk in response.content.iter_any():
        chunks.append(chunk)
        if (size := size + len(chunk)) > limit:
            raise Refused("oversized", f"an answer of more than {limit} bytes")
    return b"".join(chunks)


@asynccontextmanager
async def open_client(
    key: Key, uploads: Uploads, scope: Scope | None = None
) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=1024 * KiB,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    ) as session:
        yield Client(key, session, uploads, scope or Scope())
