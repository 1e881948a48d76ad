"""The owner collects RPCs from the run's relays; see `node.net.rpc_queue`.

An owner that cannot be dialled also answers its relays' downloads that way.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from node import commands
from node.bounded import keep_newest
from node.dht.presence import Admits
from node.errors import Busy, Refused, Unavailable
from node.net.budget import BufferBudget, Reservation
from node.net.client import PeerClient
from node.net.peers import MAX_PEERS, Peer, Peers
from node.net.progress import SMALL_SIZE
from node.net.rpc_queue import (
    ABSENT,
    BUSY,
    FOUND,
    MAX_RPCS_AT_ONCE,
    POLL_SECONDS,
    TUNNEL,
    AnswerRpc,
    QueuedRpcs,
)
from node.net.server import LookUp
from node.network import Network
from node.protocol.fields import KiB, decode
from node.protocol.peer import MAX_OWN_RELAYS
from node.protocol.pool import MAX_MESSAGE_SIZE
from node.runtime.concurrency import loop_time, task_group
from node.swarm import Swarm
from trainer.pool.membership.members import Pool

_MAX_RELAYS = 16
# A relay that brings no RPC for this long, not even its own heartbeat, gives up
# its place, if another waits for one.
_IDLE_SECONDS = 30.0
_PAUSE_SECONDS = 0.5

log = logging.getLogger(__name__)


class Relays:
    """The owner's side of its relays. If any are `trusted`, no other key may be one."""

    def __init__(
        self,
        peers: Peers,
        client: PeerClient,
        budget: BufferBudget,
        answer: AnswerRpc,
        look_up: LookUp,
        trusted: tuple[str, ...] = (),
        may_download: Callable[[str], bool] = lambda _: True,
        admits: Admits = lambda _: False,
    ) -> None:
        self.attached: set[str] = set()
        self.admits = admits
        self._peers = peers
        self._client = client
        self._budget = budget
        self._answer = answer
        self._look_up = look_up
        self._trusted = trusted
        self._may_download = may_download
        self._left_at: dict[str, float] = {}

    def listed(self) -> tuple[str, ...]:
        """For the owner's record."""
        return tuple(dict.fromkeys((*self._trusted, *sorted(self.attached))))[:MAX_OWN_RELAYS]

    def hide(self) -> None:
        """For an owner that is outbound-only. It deals with its relays alone from now on."""
        self._peers.own_reach = "none"
        self._peers.policy.keep_to_relays(self._trusted)

    async def attend(self) -> None:
        def candidates() -> list[Peer]:
            return self._waiting()[: _MAX_RELAYS - len(self.attached)]

        async def attend(relay: Peer) -> None:
            await self._collect(relay)
            self.attached.remove(relay.key)
            self._left_at[relay.key] = loop_time()
            keep_newest(self._left_at, MAX_PEERS)

        async with asyncio.TaskGroup() as group:
            while True:
                await self._peers.changes.until(candidates, 1.0)
                for relay in candidates():
                    self.attached.add(relay.key)
                    group.create_task(attend(relay))

    def _waiting(self) -> list[Peer]:
        """The relays that could be attached, each in its turn."""
        relays = [p for p in self._peers.ready("relay") if p.key not in self.attached]
        relays = [p for p in relays if not self._trusted or p.key in self._trusted]
        return sorted(relays, key=lambda peer: self._left_at.get(peer.key, 0.0))

    def _is_hidden(self) -> bool:
        return self._peers.own_reach != "dialled"

    def _is_crowded(self) -> bool:
        return len(self.attached) >= _MAX_RELAYS and bool(self._waiting())

    async def _collect(self, relay: Peer) -> None:
        """Until the relay fails or is of no use. Held and large RPCs never stop the polls."""
        open_rpcs: dict[asyncio.Task[None], str] = {}
        is_hidden = self._is_hidden()
        path = "calls?anew=1&hidden=1" if is_hidden else "calls?anew=1"
        last_rpc = loop_time()
        async with task_group() as group:
            while loop_time() - last_rpc < _IDLE_SECONDS or not self._is_crowded():
                if is_hidden != self._is_hidden() or self._peers.policy.shuns(relay.key):
                    break
                try:
                    rpcs = await self._poll(relay, path)
                except Unavailable as error:
                    await asyncio.sleep(_PAUSE_SECONDS)
                    # To attach anew would fail the RPCs that are still on their way.
                    if (open_rpcs or isinstance(error, Busy)) and self._peers.knows(relay):
                        continue
                    break
                if rpcs is not None:
                    path = "calls"
                for number, message, subnet in rpcs or ():
                    task = group.create_task(self._take(relay, number, message, subnet))
                    open_rpcs[task] = subnet
                    task.add_done_callback(open_rpcs.pop)
                if any(subnet != TUNNEL for subnet in open_rpcs.values()):
                    last_rpc = loop_time()
                # A relay that never holds the poll must not spin us.
                await asyncio.sleep(0 if rpcs else _PAUSE_SECONDS)
            for task in open_rpcs:
                task.cancel()

    async def _poll(self, relay: Peer, path: str) -> QueuedRpcs | None:
        with self._budget.hold(address=relay.key) as hold:
            hold.resize(SMALL_SIZE)  # Without room, RPCs are better left at the relay.
        raw = await self._client.ask(relay, path, SMALL_SIZE + KiB, wait=POLL_SECONDS)
        try:
            return decode(raw, QueuedRpcs)[:MAX_RPCS_AT_ONCE] if raw else None
        except Refused as refusal:
            raise self._client.drop(relay, refusal) from refusal

    async def _take(self, relay: Peer, number: int, message: bytes | int, subnet: str) -> None:
        """If anything fails, the member makes its RPC again."""
        with suppress(Unavailable, TimeoutError), self._budget.hold(address=relay.key) as hold:
            if isinstance(message, int):
                message = await self._fetch(relay, number, min(message, MAX_MESSAGE_SIZE), hold)
            hold.resize(len(message))
            if subnet == TUNNEL:
                await self._serve(relay, number, message[:400].decode(errors="replace"))
                return
            reply = await self._answer(message, subnet)
            del message
            hold.resize(len(reply))
            async with hold.moving():
                await self._client.ask(relay, f"calls/{number}", 0, reply, on_moved=hold.moved)

    async def _fetch(self, relay: Peer, number: int, size: int, hold: Reservation) -> bytes:
        """The message waits at the relay until there is room for it here."""
        with self._budget.hold(address=relay.key) as place:
            place.resize(0)
            while not hold.try_resize(size):
                await asyncio.sleep(_PAUSE_SECONDS)
        async with hold.moving():
            path = f"calls?number={number}"
            if message := await self._client.ask(relay, path, size, on_moved=hold.moved):
                return message
        raise Unavailable("its caller has left")

    async def _serve(self, relay: Peer, number: int, target: str) -> None:
        """Answer one of the relay's own GETs."""

        async def send(reply: bytes) -> None:
            with suppress(Unavailable):
                await self._client.ask(relay, f"calls/{number}", 0, reply)

        if not target.startswith("head") and not self._may_download(relay.key):
            await send(ABSENT)
            return
        address = f"via {relay.key}"
        try:
            async with self._look_up(target, relay.key, address) as data:
                await send(ABSENT if data is None else FOUND + data)
        except (Busy, Refused) as error:
            await send(BUSY + str(error).encode())


def build_relays(
    swarm: Swarm,
    pool: Pool,
    answer: AnswerRpc,
    trusted: tuple[str, ...] = (),
    admits: Admits = lambda _: False,
) -> Relays:
    def may_download(key: str) -> bool:
        return key not in pool.banned and (key in pool.members or not swarm.run.body.members_only)

    return Relays(
        swarm.peers,
        swarm.client,
        swarm.budget,
        answer,
        swarm.pieces.look_up,
        trusted=trusted,
        may_download=may_download,
        admits=admits,
    )


async def join_as_owner(network: Network, relays: Relays, run_id: str | None) -> None:
    """Enter the network, and say if a relay is needed. `run_id` is given for a public run."""
    await network.join(lambda activity: log.info("%s", activity.text))
    relay = "add --role relay to the line for a friend"  # A ticket must stay out of the log.
    if run_id:
        bootstrap = next(iter(network.settings.bootstraps), network.address)
        relay = f"`{commands.join('--role', 'relay', '--run', run_id, '--bootstrap', bootstrap)}`"
    if network.settings.outbound_only:
        log.info("this needs a relay: %s", relay)
        relays.hide()
    elif not network.hosts:
        log.info("members that cannot punch through to this node need a relay: %s", relay)
