"""The owner collects calls from the run's relays; see `node.net.call_queue`.

An owner that cannot be dialled also answers its relays' downloads that way.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from node.errors import Busy, Refused, Unavailable
from node.net.call_queue import (
    ABSENT,
    BUSY,
    FOUND,
    MAX_CALLS_AT_ONCE,
    POLL_SECONDS,
    TUNNEL,
    Answer,
    Calls,
)
from node.net.peers import Peer
from node.net.uploads import Uploads
from node.network import Network
from node.protocol.fields import KiB, decode
from node.protocol.pool import MAX_PARCEL_SIZE
from node.transfer.blobs import Swarm
from node.transfer.serve import look_up
from trainer.pool.members import Pool

_MAX_RELAYS = 16
_MAX_OPEN_SIZE = 2 * MAX_PARCEL_SIZE

log = logging.getLogger(__name__)


@dataclass
class Relays:
    """`trusted` are the only keys that may be relays, if any are given."""

    swarm: Swarm
    answer: Answer
    uploads: Uploads
    hidden: bool = False
    trusted: tuple[str, ...] = ()
    may_download: Callable[[str], bool] = lambda _: True

    def __post_init__(self) -> None:
        self.attached: set[str] = set()
        if self.hidden:
            self.swarm.peers.accepts = lambda r: "relay" in r.body.roles and self._trusts(r.signer)

    async def attend(self) -> None:
        def candidates() -> list[Peer]:
            relays = [p for p in self.swarm.peers.ready("relay") if p.key not in self.attached]
            return [p for p in relays if self._trusts(p.key)][: _MAX_RELAYS - len(self.attached)]

        async def attend(relay: Peer) -> None:
            await self._collect(relay)
            self.attached.remove(relay.key)

        async with asyncio.TaskGroup() as group:
            while True:
                await self.swarm.changes.until(candidates, 1.0)
                for relay in candidates():
                    self.attached.add(relay.key)
                    group.create_task(attend(relay))

    def _trusts(self, key: str) -> bool:
        return not self.trusted or key in self.trusted

    async def _collect(self, relay: Peer) -> None:
        """Until the relay fails."""
        swarm, open_calls = self.swarm, dict[asyncio.Task[None], int]()
        path = "calls?anew=1&hidden=1" if self.hidden else "calls?anew=1"
        async with asyncio.TaskGroup() as group:
            while True:
                while (
                    len(open_calls) > MAX_CALLS_AT_ONCE or sum(open_calls.values()) > _MAX_OPEN_SIZE
                ):
                    await asyncio.wait(list(open_calls), return_when=asyncio.FIRST_COMPLETED)
                try:
                    raw = await swarm.ask(
                        relay, path, MAX_PARCEL_SIZE + 32 * KiB, wait=POLL_SECONDS
                    )
                    calls = decode(raw, Calls)[:MAX_CALLS_AT_ONCE] if raw else []
                    path = "calls" if raw else path
                except Refused as refusal:
                    swarm.drop(relay, refusal)
                    return
                except Unavailable:
                    await asyncio.sleep(0.5)
                    return
                for call in calls:
                    task = group.create_task(self._reply(relay, *call))
                    open_calls[task] = len(call[1])
                    task.add_done_callback(open_calls.pop)
                if not calls:
                    await asyncio.sleep(0.5)  # A relay that never holds the poll must not spin us.

    async def _reply(self, relay: Peer, number: int, parcel: bytes, subnet: str) -> None:
        async def send(reply: bytes) -> None:
            with suppress(Unavailable):
                await self.swarm.ask(relay, f"calls/{number}", 0, reply)

        if subnet != TUNNEL:
            return await send(await self.answer(parcel, subnet))
        target = parcel[:400].decode(errors="replace")
        if not target.startswith("head") and not self.may_download(relay.key):
            return await send(ABSENT)
        address = f"via {relay.key}"
        try:
            async with look_up(self.swarm, self.uploads, target, relay.key, address) as data:
                return await send(ABSENT if data is None else FOUND + data)
        except (Busy, Refused) as error:
            return await send(BUSY + str(error).encode())


async def join_as_owner(network: Network, swarm: Swarm, pool: Pool, answer: Answer) -> Relays:
    if network.joining.outbound_only:
        network.dht.keep_to_bootstraps()
    await network.join(log.info)
    if not network.hosts:
        log.info("this needs a relay: intellect-node start --role relay --run %s", swarm.id)

    def may_download(key: str) -> bool:
        return key not in pool.banned and (key in pool.members or not swarm.run.body.members_only)

    uploads = network.server.uploads
    return Relays(swarm, answer, uploads, not network.hosts, pool.rules.relays, may_download)
