"""The owner collects calls from the run's relays; see `node.transfer.switchboard`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from node.errors import Refused, Unavailable
from node.protocol.fields import KiB, decode
from node.protocol.pool import MAX_PARCEL_SIZE
from node.transfer.peers import Peer
from node.transfer.swarm import Swarm
from node.transfer.switchboard import MAX_CALLS_AT_ONCE, POLL_SECONDS, Calls

_MAX_RELAYS = 16
_MAX_OPEN_SIZE = 2 * MAX_PARCEL_SIZE

Answer = Callable[[bytes], Awaitable[bytes]]


async def attend_relays(swarm: Swarm, answer: Answer) -> None:
    attached: set[str] = set()

    def candidates() -> list[Peer]:
        relays = [peer for peer in swarm.peers.ready("relay") if peer.key not in attached]
        return relays[: _MAX_RELAYS - len(attached)]

    async def attend(relay: Peer) -> None:
        await _collect(swarm, relay, answer)
        attached.remove(relay.key)

    async with asyncio.TaskGroup() as group:
        while True:
            await swarm.changes.until(candidates, 1.0)
            for relay in candidates():
                attached.add(relay.key)
                group.create_task(attend(relay))


async def _collect(swarm: Swarm, relay: Peer, answer: Answer) -> None:
    """Until the relay fails."""
    open_calls: dict[asyncio.Task[None], int] = {}
    path = "calls?anew=1"

    async def reply(number: int, parcel: bytes) -> None:
        with suppress(Unavailable):
            await swarm.ask(relay, f"calls/{number}", 0, await answer(parcel))

    async with asyncio.TaskGroup() as group:
        while True:
            while len(open_calls) > MAX_CALLS_AT_ONCE or sum(open_calls.values()) > _MAX_OPEN_SIZE:
                await asyncio.wait(list(open_calls), return_when=asyncio.FIRST_COMPLETED)
            try:
                raw = await swarm.ask(relay, path, MAX_PARCEL_SIZE + 8 * KiB, wait=POLL_SECONDS)
                path = "calls"
                calls = decode(raw, Calls)[:MAX_CALLS_AT_ONCE] if raw else []
            except Refused as refusal:
                swarm.drop(relay, refusal)
                return
            except Unavailable:
                return
            for number, parcel in calls:
                task = group.create_task(reply(number, parcel))
                open_calls[task] = len(parcel)
                task.add_done_callback(open_calls.pop)
            if not calls:
                await asyncio.sleep(0.5)  # A relay that never holds the poll must not spin us.
