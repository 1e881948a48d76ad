"""A member's calls to the owner of its run, and the choice of who carries them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from node.errors import Refused, Unavailable
from node.net.call_queue import CALL_SECONDS, POLL_SECONDS, Answer
from node.net.client import RunClient
from node.net.peers import Peers
from node.protocol.envelope import Key, R, Record, RunKey, Signed
from node.protocol.fields import MiB, encode
from node.protocol.pool import MAX_PARCEL_SIZE, Parcel, Refusal
from node.protocol.replies import Reply, read_reply
from node.protocol.run import Run
from node.runtime.status import Activity, Status

Read = Callable[[bytes], Reply]


class Carrier(Protocol):
    async def carry(self, parcel: bytes, read: Read) -> Reply:
        """Wait for an answer that `read` takes as the owner's."""

    def reconsider(self) -> None:
        """The last reply was a bad one, so prefer no peer for having carried it."""


class Caller:
    def __init__(
        self, run: Signed[Run], key: Key, next_sequence: Callable[[], int], carrier: Carrier
    ) -> None:
        self.key = key.public
        self.sign = RunKey(key, run.digest).sign
        self.next_sequence = next_sequence
        self.reconsider = carrier.reconsider
        self._run = run
        self._carrier = carrier

    async def call(
        self, record: Signed[R], *expected: type[Record], file: bytes | None = None
    ) -> Reply:
        """Waits until the owner replies. Its `Refusal` raises `Refused`."""
        parcel = encode(Parcel((record.raw,), () if file is None else (file,)))
        read = partial(read_reply, self._run, record.digest, expected)
        reply = await self._carrier.carry(parcel, read)
        if refusal := reply.get(Refusal):
            raise Refused(refusal.body.reason, refusal.body.detail)
        return reply


class PeerCarrier:
    """Tries relays and then the owner, and stays with the relay that worked last."""

    def __init__(self, owner: str, peers: Peers, client: RunClient, status: Status) -> None:
        self._owner = owner
        self._peers = peers
        self._client = client
        self._status = status
        self._last = ""

    def reconsider(self) -> None:
        self._last = ""

    async def carry(self, parcel: bytes, read: Read) -> Reply:
        before, cause = self._status.current, "no relay or owner is known"
        # A relay needs time to pass a large call on. A small call gives up on it sooner.
        wait = CALL_SECONDS if len(parcel) > MiB else POLL_SECONDS
        while True:
            for peer in sorted(self._peers.towards_owner(), key=lambda p: p.key != self._last):
                try:
                    answer = await self._client.ask(peer, "calls", MAX_PARCEL_SIZE, parcel, wait)
                    if answer is None:
                        raise Unavailable("it carries no calls for this run")
                    reply = read(answer)
                except Refused as refusal:
                    cause = str(self._client.drop(peer, refusal))
                except Unavailable as error:
                    cause = str(error)
                else:
                    self._last = "" if peer.key == self._owner else peer.key
                    if self._status.state == "cut-off":
                        self._status.doing(before)
                    return reply
            self._status.doing(Activity("cut-off", f"waiting for the owner: {cause}"))
            await asyncio.sleep(0.5)


@dataclass(frozen=True)
class LocalCarrier:
    """For a member that lives in the owner's own process."""

    answer: Answer

    def reconsider(self) -> None:
        """There is no other carrier to turn to."""

    async def carry(self, parcel: bytes, read: Read) -> Reply:
        return read(await self.answer(parcel, ""))
