"""The rendezvous protocol, as the two nodes speak it. `rendezvous_server.py` has the other end.

A node behind NAT keeps a stream open to a few DHT servers, its rendezvous servers. An asker gives
one of them a signed `PunchRequest`, which goes down that stream, and the reply comes back the same
way. The streams run under trio.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import trio
from libp2p.custom_types import TProtocol
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from node.dht.client import Dht
from node.dht.libp2p_host import Libp2pHost, info_of
from node.protocol.hole_punch import PunchRequest
from node.protocol.peer import DhtServer

# Nodes and servers find each other's streams by these names, whatever their release.
WAIT_PROTOCOL = TProtocol("/intellect/wait/1.0.0")
PUNCH_PROTOCOL = TProtocol("/intellect/meet/1.0.0")
#: How long a server waits for a `PunchRequest` and for its reply.
REQUEST_SECONDS = 8.0
_BEAT_SECONDS = 15.0
_SILENT_SECONDS = 40.0
_MAX_ANSWERING = 64


class RecordChannel:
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


async def request_punch(dht: Dht, server: DhtServer, request: bytes) -> bytes | None:
    """The reply to a `PunchRequest`. There is none if the other node is not waiting there."""
    return await dht.call(_request_punch, dht.host, server, request)


async def wait_at(
    dht: Dht,
    server: DhtServer,
    on_waiting: Callable[[], None],
    answer: Callable[[bytes], Coroutine[Any, Any, bytes]],
) -> None:
    """Answer the requests that this server brings, until it refuses, leaves or falls silent."""
    loop = asyncio.get_running_loop()
    scope = trio.CancelScope()

    async def answer_under_asyncio(request: bytes) -> bytes:
        done = trio.Event()
        reply = asyncio.run_coroutine_threadsafe(answer(request), loop)
        reply.add_done_callback(lambda _: dht.call_soon(done.set))
        await done.wait()
        return reply.result()

    async def wait() -> None:
        with scope:
            begun = partial(loop.call_soon_threadsafe, on_waiting)
            await _wait_at(dht.host, server, begun, answer_under_asyncio)

    try:
        await dht.call(wait, seconds=math.inf)
    finally:
        dht.call_soon(scope.cancel)


async def _request_punch(host: Libp2pHost, server: DhtServer, request: bytes) -> bytes:
    with trio.fail_after(REQUEST_SECONDS + 2):
        async with host.stream(info_of(server), PUNCH_PROTOCOL) as stream:
            channel = RecordChannel(stream)
            await channel.send(request)
            return await channel.receive()


async def _wait_at(
    host: Libp2pHost,
    server: DhtServer,
    on_waiting: Callable[[], object],
    answer: Callable[[bytes], Awaitable[bytes]],
) -> None:
    async def beat() -> None:
        while True:
            await channel.send(b"")
            await trio.sleep(_BEAT_SECONDS)

    async def reply_to(request: bytes) -> None:
        with suppress(Exception):
            await channel.send(await answer(request))

    async with (
        host.stream(info_of(server), WAIT_PROTOCOL) as stream,
        trio.open_nursery() as nursery,
    ):
        channel = RecordChannel(stream)
        nursery.start_soon(beat)
        await channel.receive()
        on_waiting()
        while True:
            request = await channel.receive()
            if request and len(nursery.child_tasks) <= _MAX_ANSWERING:
                nursery.start_soon(reply_to, request)
