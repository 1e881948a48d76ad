"""Whether others can reach this node, found by having a DHT peer dial it.

libp2p's AutoNAT calls hosts behind NAT reachable. Here the peer dials only the address that the
request came from, so it cannot be aimed at anyone else, and must find the asker's certificate.

    request   the HTTPS port and the DHT's (uint16 each), and the certificate's SHA-256
    answer    1 if both ports answered and 0 if not, then the address that it dialled, as text
"""

import hashlib
import ipaddress
import ssl
import struct
from contextlib import suppress
from typing import Any

import trio
from libp2p.custom_types import TProtocol
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from node.dht.client import Dht
from node.dht.libp2p_host import Libp2pHost, info_of

PROTOCOL = TProtocol("/intellect/dial-back/1.0.0")
_REQUEST = struct.Struct(">HH32s")
_DIAL_SECONDS = 4.0
_MAX_AT_ONCE = 64


def offer_dial_backs(host: Libp2pHost) -> None:
    askers: set[object] = set()

    async def handle(stream: Any) -> None:
        peer = stream.muxed_conn.peer_id
        if peer not in askers and len(askers) < _MAX_AT_ONCE:
            askers.add(peer)
            with trio.move_on_after(3 * _DIAL_SECONDS), suppress(Exception):
                request = await read_varint_prefixed_bytes_limited(stream, 64)
                https_port, dht_port, certificate = _REQUEST.unpack(request)
                ip = stream.get_remote_address()[0]
                is_reached = await _answers(ip, https_port, dht_port, certificate)
                answer = bytes([is_reached]) + ip.encode()
                await stream.write(encode_varint_prefixed(answer))
            askers.remove(peer)

    host.handle(PROTOCOL, handle)


async def ask_dial_back(
    dht: Dht, ports: tuple[int, int], certificate: str, version: int = 4
) -> tuple[bool, str] | None:
    """Whether a peer reached this node, and at which address. None if no peer would try.

    `ports` are those to dial, of HTTPS and of the DHT.
    """
    return await dht.call(_ask, dht.host, ports, certificate, version)


async def _ask(
    host: Libp2pHost, ports: tuple[int, int], certificate: str, version: int
) -> tuple[bool, str] | None:
    request = _REQUEST.pack(*ports, bytes.fromhex(certificate))
    for server in [each for each in await host.servers() if each.version == version][:3]:
        with trio.move_on_after(_DIAL_SECONDS + 2), suppress(Exception):
            await host.connect_over(server)
            async with host.stream(info_of(server), PROTOCOL) as stream:
                await stream.write(encode_varint_prefixed(request))
                answer = await read_varint_prefixed_bytes_limited(stream, 64)
                seen = ipaddress.ip_address(answer[1:].decode())
                if seen.version == version:
                    return bool(answer[0]), str(seen)
    return None


async def _answers(ip: str, https_port: int, dht_port: int, certificate: bytes) -> bool:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with trio.move_on_after(_DIAL_SECONDS), suppress(OSError, trio.BrokenResourceError):
        async with await trio.open_tcp_stream(ip, https_port) as plain:
            secure = trio.SSLStream(plain, context)
            await secure.do_handshake()
            shown = secure.getpeercert(True)
            if not isinstance(shown, bytes) or hashlib.sha256(shown).digest() != certificate:
                return False
        async with await trio.open_tcp_stream(ip, dht_port):
            return True
    return False
