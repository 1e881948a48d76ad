"""How the two ends of a link prove who they are.

Where both punch, the end that will serve shows its certificate, as on its HTTPS port. Where it
dials the other's HTTPS port, it checks that one's certificate, and then shows a pass.
"""

import asyncio
import hashlib
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from node.errors import Refused
from node.nat.link import Connection
from node.net.tls import TlsAcceptor
from node.protocol.envelope import Key, verify
from node.protocol.peer import Address, Pass

HANDSHAKE_SECONDS = 10.0
#: By ALPN, a connection to the HTTPS port that offers a link in place of making requests.
LINK_PROTOCOL = "intellect-link/1"


class LinkAcceptor:
    """The TLS server's side of a link, on a punched connection or on the HTTPS port."""

    def __init__(self, tls: TlsAcceptor) -> None:
        self._tls = tls
        self._expected: dict[str, asyncio.Future[Connection]] = {}
        tls.offer(LINK_PROTOCOL, self._accept)

    async def secure(self, end: socket.socket) -> Connection:
        """For the end of a punched connection that will serve."""
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader),
            end,
            ssl=self._tls.context,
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

    def _accept(self) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._let_in)

    async def _let_in(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, Refused):
            async with asyncio.timeout(HANDSHAKE_SECONDS if self._expected else 0):
                size = min(int.from_bytes(await reader.readexactly(2)), Pass.LIMIT)
                shown = verify(await reader.readexactly(size), Pass)
            arrival = self._expected.get(shown.signer)
            if arrival and not arrival.done() and shown.body.certificate == self._tls.certificate:
                arrival.set_result(Connection(reader, writer))
                return
        writer.transport.abort()


async def pin(end: socket.socket | Address, certificate: str) -> Connection:
    """The client's side of TLS, on a punched connection or on a new one."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([LINK_PROTOCOL])
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        if isinstance(end, Address):
            reader, writer = await asyncio.open_connection(end.ip, end.port, ssl=context)
        else:
            reader, writer = await asyncio.open_connection(
                sock=end, ssl=context, server_hostname=""
            )
    connection = Connection(reader, writer)
    shown = cast(bytes, writer.get_extra_info("ssl_object").getpeercert(True))
    if hashlib.sha256(shown).hexdigest() != certificate:
        connection.abort()
        raise ConnectionError("its certificate is not the one that it signed")
    return connection


async def connect_reverse(far: Address, certificate: str, key: Key) -> Connection:
    """Bring a link to a peer's HTTPS port."""
    connection = await pin(far, certificate)
    shown = key.sign(Pass(certificate)).raw
    connection.writer.write(len(shown).to_bytes(2) + shown)
    return connection
