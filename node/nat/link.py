"""One TLS connection that carries many, so that two nodes need only one hole punch.

It speaks HTTP/2, but only for that protocol's streams and flow control. Each stream stands for a
TCP connection to the serving end's HTTPS port, so every route and limit holds on it unchanged.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError, StreamClosedError
from h2.settings import SettingCodes, Settings

from node.net.progress import COUNTS, keep_alive, sent_counts
from node.protocol.fields import KiB, MiB
from node.runtime.concurrency import background

MAX_STREAMS = 64
# What a stream may have on its way. Downloads fill 200 Mbit/s with it, at a round trip of 80 ms.
_WINDOW = 4 * MiB
_SERVERS_WINDOW = 1 * MiB
_WINDOWS_A_LINK = 4
# Streams take turns by this much, and the buffers below hold about as much each.
# So a small RPC waits behind little of a shard.
_TURN = 64 * KiB
# Beyond this, the far end is asking for acknowledgements that it does not read.
_MAX_UNSENT = 1 * MiB
_REQUEST = [(":method", "POST"), (":scheme", "https"), (":authority", "link"), (":path", "/")]


@dataclass(frozen=True)
class Connection:
    """A TCP connection whose TLS handshake is done."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def abort(self) -> None:
        self.writer.transport.abort()


class _Stream(asyncio.Transport):
    """What aiohttp takes for a TCP connection. The link moves its bytes whenever it is woken."""

    def __init__(
        self, protocol: asyncio.Protocol, below: asyncio.BaseTransport, wake: Callable[[], None]
    ) -> None:
        super().__init__({"peername": below.get_extra_info("peername")})
        self.outgoing = bytearray()
        self.unacknowledged = 0
        self._protocol = protocol
        self._below = below
        self._wake = wake
        self._is_reading = True
        self._is_full = False
        self._is_closing = False
        protocol.connection_made(self)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        counts = sent_counts(self._below) if name == COUNTS else None
        if counts:
            return counts[0], len(self.outgoing)
        return super().get_extra_info(name, default)

    def write(self, data: Any) -> None:
        if not self._is_closing:
            self.outgoing += data
            self._wake()
            if len(self.outgoing) > _TURN and not self._is_full:
                self._is_full = True
                self._protocol.pause_writing()

    def take(self, size: int) -> bytes:
        data = bytes(self.outgoing[:size])
        del self.outgoing[:size]
        if self._is_full and len(self.outgoing) <= _TURN and not self._is_closing:
            self._is_full = False
            self._protocol.resume_writing()
        return data

    def feed(self, data: bytes) -> None:
        """Also while reading is paused, since the window then bounds what comes."""
        if data and not self._is_closing:
            self._protocol.data_received(data)

    def is_reading(self) -> bool:
        return self._is_reading or self._is_closing

    def pause_reading(self) -> None:
        self._is_reading = False

    def resume_reading(self) -> None:
        self._is_reading = True
        self._wake()

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)
        self._wake()

    def abort(self) -> None:
        self.outgoing.clear()
        self.close()


class Link:
    """One end of a link. The end that serves has `accept`, which makes each stream's protocol."""

    def __init__(
        self, connection: Connection, accept: Callable[[], asyncio.Protocol] | None = None
    ) -> None:
        #: The bytes that it has carried, in both directions.
        self.carried = 0
        self._connection = connection
        self._accept = accept
        self._streams: dict[int, _Stream] = {}
        self._awake = asyncio.Event()
        self._h2 = H2Connection(H2Configuration(client_side=accept is None))
        window = _SERVERS_WINDOW if accept else _WINDOW
        limits = {
            SettingCodes.INITIAL_WINDOW_SIZE: window,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.ENABLE_PUSH: 0,
        }
        self._h2.local_settings = Settings(accept is None, limits)
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_WINDOWS_A_LINK * window)
        connection.writer.transport.set_write_buffer_limits(_TURN)
        with suppress(OSError, AttributeError):  # It may be closed already, which `run` finds.
            end = keep_alive(connection.writer.get_extra_info("socket"))
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _TURN)

    def open(self, protocol: asyncio.Protocol) -> None:
        """Connect the protocol to the far end's server."""
        if self._connection.writer.is_closing():
            raise ConnectionError("the link has ended")
        try:
            number = self._h2.get_next_available_stream_id()
            self._h2.send_headers(number, _REQUEST)
        except ProtocolError as error:
            raise ConnectionError(f"the link takes no more: {error}") from error
        self._add(number, protocol)

    def close(self) -> None:
        self._connection.abort()

    async def run(self) -> None:
        """Until either end closes it, or the far one breaks a rule."""
        reader, writer = self._connection.reader, self._connection.writer
        try:
            with suppress(OSError, ProtocolError):
                async with background(self._keep_sending()):
                    while data := await reader.read(4 * _TURN):
                        self.carried += len(data)
                        for event in self._h2.receive_data(data):
                            self._handle(event)
                        writer.write(self._h2.data_to_send())
                        if writer.transport.get_write_buffer_size() > _MAX_UNSENT + self._round:
                            return
                        self._awake.set()
        finally:
            self.close()
            for stream in self._streams.values():
                stream.abort()

    @property
    def _round(self) -> int:
        return len(self._streams) * _TURN

    def _add(self, number: int, protocol: asyncio.Protocol) -> None:
        below = self._connection.writer.transport
        self._streams[number] = _Stream(protocol, below, self._awake.set)

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived() if self._accept:
                with suppress(StreamClosedError):
                    self._h2.send_headers(event.stream_id, [(":status", "200")])
                    self._add(event.stream_id, self._accept())
            case events.DataReceived() if stream := self._streams.get(event.stream_id):
                stream.unacknowledged += event.flow_controlled_length
                stream.feed(event.data)
            case events.DataReceived():
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamReset() if stream := self._streams.get(event.stream_id):
                stream.abort()
            case events.ConnectionTerminated():
                self.close()

    async def _keep_sending(self) -> None:
        writer = self._connection.writer
        while True:
            self._awake.clear()
            for number, stream in list(self._streams.items()):
                self._take_turn(number, stream)
            data = self._h2.data_to_send()
            writer.write(data)
            self.carried += len(data)
            await writer.drain()
            await asyncio.sleep(0)
            await self._awake.wait()

    def _take_turn(self, number: int, stream: _Stream) -> None:
        h2 = self._h2
        left = _TURN
        if stream.unacknowledged and stream.is_reading():
            h2.acknowledge_received_data(stream.unacknowledged, number)
            stream.unacknowledged = 0
        while stream.outgoing and (room := min(left, h2.local_flow_control_window(number))) > 0:
            data = stream.take(min(room, h2.max_outbound_frame_size))
            h2.send_data(number, data)
            left -= len(data)
            self._awake.set()
        # Only an answer is worth finishing. A request is closed because it has been given up.
        if stream.is_closing() and not (stream.outgoing and self._accept):
            del self._streams[number]
            state = h2.streams.get(number)
            if state and not state.closed:
                h2.reset_stream(number)
