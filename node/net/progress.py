"""Time-outs that go by the bytes that move, so that a slow line is never taken for a dead one."""

import asyncio
import socket
import struct
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from node.protocol.fields import KiB
from node.runtime.concurrency import loop_time

#: An RPC or a reply up to this size is small. Every heartbeat is, and so is its reply.
SMALL_SIZE = 64 * KiB
#: A transfer has stalled once it is this far behind this rate, a 120th of 1 Mbit/s.
STALL_SECONDS = 20.0
STALL_RATE = 1 * KiB
#: One that is this far behind this rate goes on, but nothing else waits for it.
LAG_SECONDS = 10.0
LAG_RATE = 4 * KiB
TICK_SECONDS = 1.0
# Where the system does not say what has arrived, its buffers hide this much of a slow line's work.
_BUFFERED_SECONDS = 120.0
# `tcpi_bytes_acked` and `tcpi_notsent_bytes` of Linux's `tcp_info`.
_TCP_INFO = struct.Struct("=120xQ16xI")
#: What a transport that is no socket gives `get_extra_info`, in place of those two.
COUNTS = "counts"
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 20_000}

#: Is told how many bytes have moved. Zero is a relay's word that they move beyond it.
Moved = Callable[[int], None]


def unheeded(_: int) -> None:
    """For a transfer whose progress nobody else follows."""


class Pace:
    """A deadline that each byte puts off, at `rate`. At most `slack` seconds can be saved up."""

    def __init__(self, rate: float, slack: float) -> None:
        self.until = loop_time() + slack
        self._rate = rate
        self._slack = slack

    def moved(self, size: int) -> None:
        now = loop_time()
        self.until = min(now + self._slack, max(now, self.until) + size / self._rate)

    def renew(self) -> None:
        self.until = loop_time() + self._slack


class TransferProgress:
    """The stall time-out of one exchange on one connection. `watching` makes it."""

    def __init__(self, timeout: asyncio.Timeout, on_moved: Moved) -> None:
        self._timeout: asyncio.Timeout | None = timeout
        self._on_moved = on_moved
        self._pace = Pace(STALL_RATE, STALL_SECONDS)
        self._wait = 0.0
        self._buffered_seconds = 0.0
        self._tick: asyncio.TimerHandle | None = None

    def moved(self, size: int) -> None:
        if size:
            self._pace.moved(size)
        else:
            self._pace.renew()
        self.allow(self._wait)
        self._on_moved(size)

    def allow(self, wait: float) -> None:
        """From now on the peer may take this long to think, on top of any silence."""
        self._wait = wait
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._pace.until + wait + self._buffered_seconds)

    async def send(
        self,
        chunks: AsyncIterable[memoryview],
        write: Callable[[memoryview], Awaitable[None]],
        transport: asyncio.BaseTransport | None,
    ) -> None:
        """A write returns once megabytes of buffers have taken it, which says little."""
        is_counted = self.follow(transport)
        if not is_counted:
            self._buffered_seconds = _BUFFERED_SECONDS
        async for chunk in chunks:
            await write(chunk)
            if not is_counted:
                self.moved(len(chunk))

    def follow(self, transport: asyncio.BaseTransport | None) -> bool:
        """Count what the peer acknowledges from now on. False if the system does not say."""

        def count(before: int) -> None:
            counts = sent_counts(transport) if self._timeout else None
            if counts:
                self._tick = asyncio.get_running_loop().call_later(TICK_SECONDS, count, counts[0])
                if counts[0] > before:
                    self.moved(counts[0] - before)

        counts = sent_counts(transport)
        if counts:
            count(counts[0])
        return counts is not None

    def close(self) -> None:
        self._timeout = None
        if self._tick:
            self._tick.cancel()


@asynccontextmanager
async def watching(on_moved: Moved = unheeded) -> AsyncIterator[TransferProgress]:
    """Raises `TimeoutError` if the block's transfer stalls."""
    async with asyncio.timeout(STALL_SECONDS) as timeout:
        progress = TransferProgress(timeout, on_moved)
        try:
            yield progress
        finally:
            progress.close()


def keep_alive(end: socket.socket) -> socket.socket:
    """Has the system end a connection whose far end has not been heard of for 20 s.

    Nothing else tells a held request that the address of either end has changed. The probes also
    keep a router from forgetting the connection.
    """
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            end.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return end


def has_unsent(transport: asyncio.BaseTransport | None) -> bool:
    counts = sent_counts(transport)
    return counts is not None and counts[1] > 0


def sent_counts(transport: asyncio.BaseTransport | None) -> tuple[int, ...] | None:
    """The bytes that the peer has acknowledged, and those that wait to leave."""
    if sys.platform == "linux" and transport and not transport.is_closing():
        if own := transport.get_extra_info(COUNTS):
            return tuple(own)
        with suppress(OSError, struct.error):
            if end := transport.get_extra_info("socket"):
                info = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                return _TCP_INFO.unpack(info)
    return None
