"""How a DHT server brings together two nodes that cannot dial each other. Runs under trio.

A node that is not reachable keeps a stream open to a few servers, its introducers. An asker gives
one of them a signed `PunchRequest`, which goes down that stream, and the reply comes back the same
way. An introducer passes on only addresses from which it has just been asked for a look.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio
from libp2p.custom_types import TProtocol
from libp2p.peer.peerinfo import PeerInfo
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from node.dht.libp2p_host import Libp2pHost, key_of
from node.net.limits import RateLimit, network_of
from node.protocol.envelope import NO_RUN, verify
from node.protocol.hole_punch import PunchReply, PunchRequest

WAIT, MEET = TProtocol("/intellect/wait/1.0.0"), TProtocol("/intellect/meet/1.0.0")
# Each holds a connection, of which a bootstrap has 900 and a node 300.
_WAITING_SHARE = 0.6
_MAX_A_NETWORK = 32
# Meetings a second from one network, and at once.
_RATE, _BURST = 4.0, 128
_BEAT_SECONDS, _SILENT_SECONDS = 15.0, 40.0
_MEETING_SECONDS = 8.0
_MAX_ANSWERING = 64


class _Channel:
    """Records on a stream that several tasks write to. An empty one is a sign of life."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._lock = trio.Lock()

    async def send(self, record: bytes) -> None:
        async with self._lock:
            await self._stream.write(encode_varint_prefixed(record))

    async def receive(self) -> bytes:
        with trio.fail_after(_SILENT_SECONDS):
            return await read_varint_prefixed_bytes_limited(self._stream, PunchRequest.LIMIT)


@dataclass
class _Waiter:
    channel: _Channel
    scope: trio.CancelScope
    #: By the digest of each meeting that it has been asked for.
    replies: dict[str, trio.MemorySendChannel[bytes]] = field(default_factory=dict)


class RendezvousServer:
    def __init__(self, host: Libp2pHost, max_connections: int) -> None:
        self.waiters: dict[str, _Waiter] = {}
        self.hole_puncher = 0
        self._host = host
        self._most = int(_WAITING_SHARE * max_connections)
        self._networks: Counter[str] = Counter()
        self._limit = RateLimit(_RATE, burst=_BURST)

    def offer(self) -> None:
        self._host.handle(WAIT, self._keep_waiting)
        self._host.handle(MEET, self._introduce)

    async def _keep_waiting(self, stream: Any) -> None:
        key, network = key_of(stream.muxed_conn.peer_id), network_of(stream.get_remote_address()[0])
        if earlier := self.waiters.pop(key, None):  # From before its address changed.
            earlier.scope.cancel()
        if len(self.waiters) >= self._most or self._networks[network] >= _MAX_A_NETWORK:
            return
        waiter = self.waiters[key] = _Waiter(_Channel(stream), trio.CancelScope())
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
        if asker := waiter.replies.pop(reply.meeting, None):
            asker.send_nowait(raw if not reply.seen or self._host.has_seen(reply.seen) else b"")

    async def _introduce(self, stream: Any) -> None:
        self._limit.spend(network_of(stream.get_remote_address()[0]))
        channel, reply = _Channel(stream), b""
        with trio.fail_after(_MEETING_SECONDS):
            asker = key_of(stream.muxed_conn.peer_id)
            meeting = verify(await channel.receive(), PunchRequest, NO_RUN, asker)
            waiter = self.waiters.get(meeting.body.to)
            if waiter and self._host.has_seen(meeting.body.seen):
                waiter.replies[meeting.digest], replies = trio.open_memory_channel[bytes](1)
                try:
                    await waiter.channel.send(meeting.raw)
                    reply = await replies.receive()
                finally:
                    waiter.replies.pop(meeting.digest, None)
                self.hole_puncher += 1
            await channel.send(reply)


async def ask_to_meet(host: Libp2pHost, introducer: PeerInfo, meeting: bytes) -> bytes:
    """Empty if the other node is not waiting there."""
    with trio.fail_after(_MEETING_SECONDS + 2):
        async with host.stream(introducer, MEET) as stream:
            channel = _Channel(stream)
            await channel.send(meeting)
            return await channel.receive()


async def wait_for_hole_puncher(
    host: Libp2pHost,
    introducer: PeerInfo,
    on_waiting: Callable[[], object],
    answer: Callable[[bytes], Awaitable[bytes]],
) -> None:
    """Until the introducer refuses, leaves or falls silent."""

    async def beat() -> None:
        while True:
            await channel.send(b"")
            await trio.sleep(_BEAT_SECONDS)

    async def reply_to(meeting: bytes) -> None:
        with suppress(Exception):
            await channel.send(await answer(meeting))

    async with host.stream(introducer, WAIT) as stream, trio.open_nursery() as nursery:
        channel = _Channel(stream)
        nursery.start_soon(beat)
        await channel.receive()
        on_waiting()
        while True:
            meeting = await channel.receive()
            if meeting and len(nursery.child_tasks) <= _MAX_ANSWERING:
                nursery.start_soon(reply_to, meeting)
