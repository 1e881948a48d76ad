"""The owner collects calls from the run's relays; see `node.net.call_queue`.

An owner that cannot be dialled also answers its relays' downloads that way.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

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
from node.net.client import RunClient
from node.net.peers import Peer, Peers
from node.net.server import LookUp
from node.network import Network
from node.protocol.fields import KiB, decode
from node.protocol.pool import MAX_PARCEL_SIZE
from node.swarm import Swarm
from trainer.pool.members import Pool

_MAX_RELAYS = 16
_MAX_OPEN_SIZE = 2 * MAX_PARCEL_SIZE

log = logging.getLogger(__name__)


class Relays:
    """`trusted` are the only keys that may be relays, if any are given."""

    def __init__(
        self,
        peers: Peers,
        client: RunClient,
        answer: Answer,
        look_up: LookUp,
        trusted: tuple[str, ...] = (),
        may_download: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self.attached: set[str] = set()
        self._peers = peers
        self._client = client
        self._answer = answer
        self._look_up = look_up
        self._trusted = trusted
        self._may_download = may_download
        self._is_hidden = False

    def hide(self) -> None:
        """For an owner that nobody can dial. It deals with its relays alone from now on."""
        self._is_hidden = True
        self._peers.keep_to_relays(self._trusted)

    async def attend(self) -> None:
        def candidates() -> list[Peer]:
            relays = [p for p in self._peers.ready("relay") if p.key not in self.attached]
            return [p for p in relays if self._trusts(p.key)][: _MAX_RELAYS - len(self.attached)]

        async def attend(relay: Peer) -> None:
            await self._collect(relay)
            self.attached.remove(relay.key)

        async with asyncio.TaskGroup() as group:
            while True:
                await self._peers.changes.until(candidates, 1.0)
                for relay in candidates():
                    self.attached.add(relay.key)
                    group.create_task(attend(relay))

    def _trusts(self, key: str) -> bool:
        return not self._trusted or key in self._trusted

    async def _collect(self, relay: Peer) -> None:
        """Until the relay fails."""
        open_calls = dict[asyncio.Task[None], int]()
        path = "calls?anew=1&hidden=1" if self._is_hidden else "calls?anew=1"
        async with asyncio.TaskGroup() as group:
            while True:
                while (
                    len(open_calls) > MAX_CALLS_AT_ONCE or sum(open_calls.values()) > _MAX_OPEN_SIZE
                ):
                    await asyncio.wait(list(open_calls), return_when=asyncio.FIRST_COMPLETED)
                try:
                    raw = await self._client.ask(
                        relay, path, MAX_PARCEL_SIZE + 32 * KiB, wait=POLL_SECONDS
                    )
                    calls = decode(raw, Calls)[:MAX_CALLS_AT_ONCE] if raw else []
                    path = "calls" if raw else path
                except Refused as refusal:
                    self._client.drop(relay, refusal)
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
                await self._client.ask(relay, f"calls/{number}", 0, reply)

        if subnet != TUNNEL:
            return await send(await self._answer(parcel, subnet))
        target = parcel[:400].decode(errors="replace")
        if not target.startswith("head") and not self._may_download(relay.key):
            return await send(ABSENT)
        address = f"via {relay.key}"
        try:
            async with self._look_up(target, relay.key, address) as data:
                return await send(ABSENT if data is None else FOUND + data)
        except (Busy, Refused) as error:
            return await send(BUSY + str(error).encode())


def build_relays(swarm: Swarm, pool: Pool, answer: Answer, trusted: tuple[str, ...] = ()) -> Relays:
    def may_download(key: str) -> bool:
        return key not in pool.banned and (key in pool.members or not swarm.run.body.members_only)

    return Relays(swarm.peers, swarm.client, answer, swarm.pieces.look_up, trusted, may_download)


async def join_as_owner(network: Network, relays: Relays, run_id: str) -> None:
    if network.settings.outbound_only:
        network.dht.keep_to_bootstraps()
    await network.join(lambda activity: log.info("%s", activity.text))
    if not network.hosts:
        log.info("this needs a relay: intellect-node start --role relay --run %s", run_id)
        relays.hide()
