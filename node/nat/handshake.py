"""How the two ends of a link prove who they are.

Where both punch, the end that will serve shows its certificate, as on its HTTPS port. Where it
dials the other's HTTPS port, it checks that one's certificate, and then shows a pass.
"""

import asyncio
import hashlib
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from node.errors import Refused
from node.nat.link import Connection
from node.net.tls import LINK_PROTOCOL
from node.protocol.envelope import Key, verify
from node.protocol.peer import Address, Pass

HANDSHAKE_SECONDS = 10.0


class TlsAcceptor:
    """A server's side of TLS. `accept` makes the protocol that answers a connection's requests."""

    def __init__(
        self, context: ssl.SSLContext, certificate: str, accept: Callable[[], asyncio.Protocol]
    ) -> None:
        self.certificate = certificate
        self.accept = accept
        self._context = context
        self._expected: dict[str, asyncio.Future[Connection]] = {}

    async def listen(self, end: socket.socket) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_server(
            lambda: _Switch(self._choose), sock=end, ssl=self._context, backlog=128
        )

    async def secure(self, end: socket.socket) -> Connection:
        """For the end of a punched connection that will serve."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader),
            end,
            ssl=self._context,
            ssl_handshake_timeout=HANDSHAKE_SECONDS,
        )
        return Connection(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    @contextmanager
    def expecting(self, key: str) -> Iterator[asyncio.Future[Connection]]:
        """Only within the block may this key bring a link to the HTTPS port."""
        self._expected[key] = arrival = asyncio.get_running_loop().create_future()
        try:
            yield arrival
        except BaseException:
            if arrival.done() and not arrival.cancelled():
                arrival.result().abort()
            raise
        finally:
            del self._expected[key]

    def _choose(self, alpn: str | None) -> asyncio.Protocol:
        if alpn == LINK_PROTOCOL:
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._let_in)
        return self.accept()

    async def _let_in(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, Refused):
            async with asyncio.timeout(HANDSHAKE_SECONDS if self._expected else 0):
                size = min(int.from_bytes(await reader.readexactly(2)), Pass.LIMIT)
                shown = verify(await reader.readexactly(size), Pass)
            arrival = self._expected.get(shown.signer)
            if arrival and not arrival.done() and shown.body.certificate == self.certificate:
                return arrival.set_result(Connection(reader, writer))
        return writer.transport.abort()


class _Switch(asyncio.Protocol):
    """Hands a connection on, by what its TLS handshake has agreed."""

    def __init__(self, choose: Callable[[str | None], asyncio.Protocol]) -> None:
        self._choose = choose

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        protocol = self._choose(transport.get_extra_info("ssl_object").selected_alpn_protocol())
        transport.set_protocol(protocol)
        protocol.connection_made(transport)


async def pin(end: socket.socket | Address, certificate: str) -> Connection:
    """The client's side of TLS, on a punched connection or on a new one."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([LINK_PROTOCOL])
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        if isinstance(end, Address):
            streams = await asyncio.open_connection(end.ip, end.port, ssl=context)
        else:
            streams = await asyncio.open_connection(sock=end, ssl=context, server_hostname="")
    connection = Connection(*streams)
    shown = cast(bytes, connection.writer.get_extra_info("ssl_object").getpeercert(True))
    if hashlib.sha256(shown).hexdigest() != certificate:
        connection.abort()
        raise ConnectionError("its certificate is not the one that it signed")
    return connection


async def connect_reverse(far: Address, certificate: str, key: Key) -> Connection:
    """Bring a link to a peer's HTTPS port."""
    connection, shown = await pin(far, certificate), key.sign(Pass(certificate)).raw
    connection.writer.write(len(shown).to_bytes(2) + shown)
    return connection
