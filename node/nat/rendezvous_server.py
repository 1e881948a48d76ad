"""How a DHT server brings together two nodes that cannot dial each other. Runs under trio.

It passes on only addresses from which it has just had a binding request, so that it cannot be used
to aim a node at anyone else. `rendezvous.py` describes the protocol.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import trio

from node.dht.libp2p_host import Libp2pHost, key_of
from node.nat.reflector import AddressReflector
from node.nat.rendezvous import PUNCH_PROTOCOL, REQUEST_SECONDS, WAIT_PROTOCOL, RecordChannel
from node.net.limits import RateLimit, network_of
from node.protocol.envelope import NO_RUN, verify
from node.protocol.hole_punch import PunchReply, PunchRequest

# Each holds a connection, of which a bootstrap has 900 and a node 300.
_WAITING_SHARE = 0.6
_MAX_A_NETWORK = 32
# Requests a second from one network, and at once.
_RATE = 4.0
_BURST = 128


@dataclass
class _Waiter:
    channel: RecordChannel
    scope: trio.CancelScope
    #: By the digest of each request that it has been asked for.
    replies: dict[str, trio.MemorySendChannel[bytes]] = field(default_factory=dict)


class RendezvousServer:
    """Keeps the streams of the nodes that wait here, and carries requests down them."""

    def __init__(self, reflector: AddressReflector, max_connections: int) -> None:
        self.waiters: dict[str, _Waiter] = {}
        self.punches_arranged = 0
        self._reflector = reflector
        self._most = int(_WAITING_SHARE * max_connections)
        self._networks: Counter[str] = Counter()
        self._limit = RateLimit(_RATE, burst=_BURST)

    def offer(self, host: Libp2pHost) -> None:
        host.handle(WAIT_PROTOCOL, self._keep_waiting)
        host.handle(PUNCH_PROTOCOL, self._pass_on)

    async def _keep_waiting(self, stream: Any) -> None:
        key = key_of(stream.muxed_conn.peer_id)
        network = network_of(stream.get_remote_address()[0])
        if earlier := self.waiters.pop(key, None):  # From before its address changed.
            earlier.scope.cancel()
        if len(self.waiters) >= self._most or self._networks[network] >= _MAX_A_NETWORK:
            return
        waiter = self.waiters[key] = _Waiter(RecordChannel(stream), trio.CancelScope())
        self._networks[network] += 1
        try:
            with waiter.scope:
                while True:
                    if raw := await waiter.channel.receive():
                        self._pass_back(waiter, raw, key)
                    else:
                        await waiter.channel.send(b"")
        finally:
            self._networks -= Counter([network])
            if self.waiters.get(key) is waiter:
                del self.waiters[key]

    def _pass_back(self, waiter: _Waiter, raw: bytes, key: str) -> None:
        reply = verify(raw, PunchReply, NO_RUN, key).body
        if asker := waiter.replies.pop(reply.request, None):
            is_safe = not reply.seen or self._reflector.has_seen(reply.seen)
            asker.send_nowait(raw if is_safe else b"")

    async def _pass_on(self, stream: Any) -> None:
        self._limit.spend(network_of(stream.get_remote_address()[0]))
        channel = RecordChannel(stream)
        reply = b""
        with trio.fail_after(REQUEST_SECONDS):
            asker = key_of(stream.muxed_conn.peer_id)
            request = verify(await channel.receive(), PunchRequest, NO_RUN, asker)
            waiter = self.waiters.get(request.body.to)
            if waiter and self._reflector.has_seen(request.body.seen):
                waiter.replies[request.digest], replies = trio.open_memory_channel[bytes](1)
                try:
                    await waiter.channel.send(request.raw)
                    reply = await replies.receive()
                finally:
                    waiter.replies.pop(request.digest, None)
                self.punches_arranged += 1
            await channel.send(reply)
