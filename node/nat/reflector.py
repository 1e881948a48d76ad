"""Tells a caller the address that its connection comes from, as a STUN server does. Under trio.

A node asks before each hole punch, and every few seconds to notice a new address. So this stands in
libp2p's list of security protocols, and answers without the cost of a handshake. A forged answer
can only spoil a hole punch, or cause a dial-back.
"""

import time
from typing import Any

from libp2p.abc import ISecureTransport
from libp2p.security.exceptions import HandshakeFailure

from node.bounded import keep_newest
from node.protocol.fields import encode
from node.protocol.peer import Address

_FRESH_SECONDS = 30.0
_MAX_REMEMBERED = 16384


class AddressReflector(ISecureTransport):
    """Answers binding requests, and remembers for a while where they came from."""

    def __init__(self) -> None:
        self._seen: dict[Address, float] = {}

    def has_seen(self, address: Address) -> bool:
        return address in self._seen and time.monotonic() - self._seen[address] < _FRESH_SECONDS

    async def secure_inbound(self, conn: Any) -> Any:
        address = Address(*conn.get_remote_address())
        self._seen[address] = time.monotonic()
        keep_newest(self._seen, _MAX_REMEMBERED)
        await conn.write(encode(address))
        raise HandshakeFailure("a binding request ends here")

    async def secure_outbound(self, conn: Any, peer_id: Any) -> Any:
        raise HandshakeFailure("the peer does not speak Noise")
