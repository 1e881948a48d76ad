"""TCP through two routers at once.

A router lets a packet in if it looks like the answer to one that went out. So each node learns how
one of its ports looks from outside, and then both connect from that port to the other's.
"""

import asyncio
import random
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from node.errors import Refused, Unavailable
from node.protocol.fields import decode
from node.protocol.peer import Address
from node.runtime.addresses import ANYWHERE
from node.runtime.concurrency import background

BINDING_PROTOCOL = "/intellect/look/1.0.0"
# Long enough for the system to repeat an unanswered packet twice.
PUNCH_SECONDS = 5.0
_BINDING_SECONDS = 4.0
# Some routers answer an early packet with a reset.
_RETRY_SECONDS = (0.05, 0.3)
# In libp2p's multistream-select, where each line follows its length, and is echoed if accepted.
_GREETING = b"".join(
    bytes([len(line) + 1]) + line.encode() + b"\n"
    for line in ("/multistream/1.0.0", BINDING_PROTOCOL)
)


@dataclass(frozen=True)
class ObservedAddress:
    """The two ends of a router: where a connection left from, and where it seemed to."""

    own: Address
    seen: Address


async def binding_request(server: Address, port: int = 0) -> ObservedAddress:
    """Ask a DHT server how this port, or a new one, looks from there."""
    loop = asyncio.get_running_loop()
    answer = b""
    try:
        with _bound(server.version, port) as end:
            async with asyncio.timeout(_BINDING_SECONDS):
                await loop.sock_connect(end, (server.ip, server.port))
                await loop.sock_sendall(end, _GREETING)
                while len(answer) < 256 and (data := await loop.sock_recv(end, 256)):
                    answer += data
                    if not _GREETING.startswith(answer[: len(_GREETING)]):
                        raise Unavailable(f"{server.ip} is no address reflector")
            own = Address(*end.getsockname()[:2])
            return ObservedAddress(own, decode(answer[len(_GREETING) :], Address))
    except (OSError, Refused) as error:
        raise Unavailable(f"{server.ip} does not answer") from error


async def punch(port: int, far: Address) -> socket.socket:
    """A connection between this port and the far one, which must be doing the same."""
    loop = asyncio.get_running_loop()
    made: asyncio.Queue[socket.socket] = asyncio.Queue()

    async def connect() -> None:
        while True:
            with suppress(OSError), _bound(far.version, port) as end:
                await loop.sock_connect(end, (far.ip, far.port))
                made.put_nowait(end.dup())
                return
            await asyncio.sleep(random.uniform(*_RETRY_SECONDS))

    async def accept() -> None:
        """Its packet may come between two tries, or from a port that its router has changed."""
        with _bound(far.version, port) as listener:
            listener.listen()
            while True:
                end, (ip, *_) = await loop.sock_accept(listener)
                if ip == far.ip:
                    made.put_nowait(end)
                else:
                    end.close()

    try:
        async with asyncio.timeout(PUNCH_SECONDS), background(connect(), accept()):
            return await made.get()
    finally:
        while not made.empty():
            made.get_nowait().close()


def _bound(version: int, port: int) -> socket.socket:
    family = socket.AF_INET6 if version == 6 else socket.AF_INET
    with ExitStack() as stack:
        end = stack.enter_context(socket.socket(family))
        end.setblocking(False)
        # A new port is chosen before it is shared, so that it is nobody else's.
        if not port:
            end.bind((ANYWHERE[version], 0))
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            end.setsockopt(socket.SOL_SOCKET, option, 1)
        if port:
            end.bind((ANYWHERE[version], port))
        stack.pop_all()
    return end
