"""A simulated machine's line to the trainer, and what may go wrong on it."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from node.errors import Refused, Unavailable
from node.net.blocklist import Blocklist
from node.net.hedged_rpc import Rpc
from node.net.peers import Peer, Peers
from node.net.progress import Moved, unheeded
from node.net.rpc import PeerRoute
from node.protocol.envelope import Signed
from node.protocol.peer import Hardware, NodeRecord, Role
from node.protocol.pool import open_message
from node.protocol.replies import RpcReply
from node.protocol.run import Run
from node.protocol.version import PROTOCOL
from node.runtime.concurrency import loop_time
from node.runtime.status import Status
from sim.virtual.groups import real_size
from sim.virtual.owner import VirtualTrainer
from sim.virtual.spec import Machines

LATENCY_SECONDS = 0.04
# How long it takes a sender to find that nothing comes back.
_TIMEOUT_SECONDS = 5.0


@dataclass
class SharedLink:
    """One direction of the owner's line, which the friends' files take in turn."""

    megabits: float
    _free_at: float = 0.0

    def seconds_for(self, size: int) -> float:
        now = loop_time()
        self._free_at = max(now, self._free_at) + 8e-6 * size / self.megabits
        return self._free_at - now if size else 0.0


@dataclass
class Line:
    """Carries a machine's RPCs to whichever trainer is up. `spawn` starts a task beside it."""

    rates: Machines
    subnet: str
    trainer: Callable[[], VirtualTrainer]
    rng: random.Random
    spawn: Callable[[Coroutine[Any, Any, None]], object]
    #: The longest that a relay keeps an RPC before it sends it again.
    replay_seconds: float
    #: The owner's line, where this machine's files are large enough for that to count.
    to_owner: SharedLink | None = None
    from_owner: SharedLink | None = None
    #: `sim.virtual.faults` turns the rest on and off. The delay adds to the latency.
    is_cut_off: bool = False
    delay: float = 0.0
    #: The chances that a reply is lost, and that a relay sends an RPC again later.
    loss: float = 0.0
    replay: float = 0.0

    async def carry(self, rpc: Rpc) -> RpcReply:
        while True:
            with suppress(Unavailable):
                return rpc.read(await self.exchange(rpc.message))

    async def exchange(self, message: bytes) -> bytes:
        """Send a message and wait for the reply. Raises `Unavailable` if either is lost."""
        await self._travel(message, self.rates.megabits_up, self.to_owner)
        trainer = self.trainer()
        if trainer.is_up and not self.is_cut_off:
            if self.replay and self.rng.random() < self.replay:
                self.spawn(self._replay(message))
            with suppress(Unavailable):  # The trainer was killed before it had saved.
                reply = await trainer.service.answer(message, self.subnet)
                was_sent = trainer.is_up
                await self._travel(reply, self.rates.megabits_down, self.from_owner)
                is_lost = self.is_cut_off or (self.loss and self.rng.random() < self.loss)
                if was_sent and not is_lost:
                    return reply
        await asyncio.sleep(_TIMEOUT_SECONDS)
        raise Unavailable("no reply came")

    async def _travel(self, message: bytes, megabits: float, shared: SharedLink | None) -> None:
        size = sum(map(real_size, open_message(message).files))
        seconds = max(8e-6 * size / megabits, shared.seconds_for(size) if shared else 0.0)
        await asyncio.sleep(LATENCY_SECONDS + self.delay + seconds)

    async def _replay(self, message: bytes) -> None:
        await asyncio.sleep(self.rng.random() * self.rng.choice((0.001, 1)) * self.replay_seconds)
        if self.trainer().is_up:
            with suppress(Unavailable):
                await self.trainer().service.answer(message, self.subnet)


class _RelayedLine:
    """A machine's requests to the owner and to relays. A deaf relay takes one and says nothing."""

    def __init__(self, line: Line, peers: Peers, is_deaf: Mapping[str, bool]) -> None:
        self._line = line
        self._peers = peers
        self._is_deaf = is_deaf

    async def ask(
        self,
        peer: Peer,
        path: str,
        limit: int,
        body: bytes | None = None,
        wait: float = 0,
        on_moved: Moved = unheeded,
    ) -> bytes:
        assert body
        try:
            if self._is_deaf.get(peer.key):
                await asyncio.sleep(wait + _TIMEOUT_SECONDS)
                raise Unavailable("it stalled")
            reply = await self._line.exchange(body)
        except Unavailable:
            self._peers.failed(peer)
            raise
        self._peers.succeeded(peer)
        return reply

    def drop(self, peer: Peer, refusal: Refused) -> Unavailable:
        raise AssertionError(f"the owner's own reply was refused: {refusal}")


def relayed_route(
    key: str, run: Signed[Run], line: Line, relays: Mapping[str, bool], status: Status
) -> PeerRoute:
    """The real route of a member that knows the owner and these relays, each deaf or not."""
    peers = Peers(key, run.digest, run.signer, Blocklist())
    for other in (run.signer, *relays):
        role: Role = "relay" if other in relays else "trainer"
        record = NodeRecord(0, (), 1, "", (role,), (run.digest,), Hardware(0, 0), "", PROTOCOL)
        peers.add(Signed(b"", run.digest, other, record))
    return PeerRoute(run.signer, peers, _RelayedLine(line, peers, relays), status)
