"""A node's dealings with the owner of its run: being invited, and making calls."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from node.cli.command import RECENT_LOG
from node.errors import Refused, Unavailable
from node.net.call_queue import CALL_SECONDS, POLL_SECONDS
from node.protocol.envelope import Key, R, Record, Signed, kind_of, verify
from node.protocol.fields import MAX_SENTENCE, MiB, encode
from node.protocol.peer import Role
from node.protocol.pool import (
    HEARTBEAT_SECONDS,
    MAX_PARCEL_SIZE,
    Heartbeat,
    Invite,
    Log,
    Parcel,
    Refusal,
    Standing,
    open_parcel,
)
from node.protocol.run import Head
from node.rewards.abilities import BUILT_IN
from node.runtime.concurrency import Changes
from node.runtime.hardware import detect_hardware
from node.runtime.status import CUT_OFF, Status
from node.transfer.blobs import Swarm


@dataclass(frozen=True)
class Reply:
    """The owner's verified records, by kind."""

    records: dict[str, Signed[Record]]
    files: tuple[bytes, ...]

    def get(self, kind: type[R]) -> Signed[R] | None:
        return self.records.get(kind.KIND)  # type: ignore[return-value]

    def need(self, kind: type[R]) -> Signed[R]:
        if (record := self.get(kind)) is None:
            raise Refused("malformed", f"the owner's reply lacks a {kind.KIND} record")
        return record


class Membership:
    """`local` carries calls for a member that lives in the owner's own process."""

    invite: Invite
    standing: Standing

    def __init__(
        self,
        swarm: Swarm,
        key: Key,
        next_sequence: Callable[[], int],
        roles: tuple[Role, ...],
        status: Status,
        local: Callable[[bytes], Awaitable[bytes]] | None = None,
        rewards: tuple[str, ...] = BUILT_IN,
    ) -> None:
        # The owner has no need to know of plug-ins that its run does not use.
        used = {source.reward for source in swarm.run.body.sources}
        self._rewards = tuple(name for name in rewards if name in used)
        self.swarm = swarm
        self.status = status
        self.next_sequence = next_sequence
        #: Notified of each new standing.
        self.changes = Changes()
        self._key = key
        self.roles = roles
        self.shares_log = False
        self.must_restart = False
        self._local = local
        self._carrier = ""

    def sign(self, body: R) -> Signed[R]:
        return self._key.sign(body, self.swarm.id)

    async def beat(self) -> None:
        """Tell the owner how things are, and learn the invite and standing. Waits until it can."""
        status = self.status
        while True:
            heartbeat = self.sign(self._heartbeat())
            try:
                reply = await self.call(heartbeat, Invite, Standing, Head)
                invite, standing = reply.need(Invite).body, reply.need(Standing).body
                if invite.key != heartbeat.signer or standing.heartbeat != heartbeat.digest:
                    raise Refused("replayed", "the reply is to another heartbeat")
                if head := reply.get(Head):
                    self.swarm.offer_head(head.raw)
                break
            except Refused as refusal:
                self._carrier = ""
                status.doing(f"waiting to be admitted: {refusal}")
                await asyncio.sleep(2.0)
        if self.swarm.run.body.members_only and not self._local:
            self.swarm.client.invite = reply.need(Invite).raw
        self.invite, self.standing = invite, standing
        status.totals, status.receipts = standing.totals, standing.receipts
        status.slashed = standing.slashed
        self.changes.notify()
        self.must_restart |= "restart" in standing.orders
        if "send-log" in standing.orders:
            lines = tuple(line[:MAX_SENTENCE] for line in RECENT_LOG) if self.shares_log else None
            with suppress(Refused):
                await self.call(self.sign(Log(heartbeat.body.sequence, lines)))

    async def keep_beating(self) -> None:
        swarm, key = self.swarm, self._key.public

        def is_called() -> bool:
            return bool(swarm.signed_head) and key.startswith(swarm.head.called)

        while True:
            await asyncio.sleep(1.0)
            await swarm.changes.until(is_called, HEARTBEAT_SECONDS - 1.0)
            await self.beat()

    async def call(
        self, record: Signed[R], *expected: type[Record], file: bytes | None = None
    ) -> Reply:
        """Try relays and the owner until the owner replies. Its `Refusal` raises `Refused`."""
        parcel = encode(Parcel((record.raw,), () if file is None else (file,)))
        kinds: list[type[Record]] = [*expected, Refusal]
        read = partial(self._read, record.digest, {kind.KIND: kind for kind in kinds})
        reply = read(await self._local(parcel)) if self._local else await self._carry(parcel, read)
        if refusal := reply.get(Refusal):
            raise Refused(refusal.body.reason, refusal.body.detail)
        return reply

    def _heartbeat(self) -> Heartbeat:
        status = self.status
        metrics = {
            "peers": status.peers,
            "received_bytes": self.swarm.client.received,
            "seconds_at_it": max(0, int(time.time() - status.since)),
        }
        if (policy := self.swarm.newest_held()) is not None:
            metrics["policy"] = policy
        sequence, activity = self.next_sequence(), status.activity[:MAX_SENTENCE]
        return Heartbeat(
            sequence, status.name, self.roles, self._rewards, detect_hardware(), activity, metrics
        )

    async def _carry(self, parcel: bytes, read: Callable[[bytes], Reply]) -> Reply:
        swarm, before = self.swarm, self.status.activity
        cause = "no relay or owner is known"
        # A relay needs time to pass a large call on. A small call gives up on it sooner.
        wait = CALL_SECONDS if len(parcel) > MiB else POLL_SECONDS
        while True:
            carriers = swarm.peers.towards_owner()
            for peer in sorted(carriers, key=lambda peer: peer.key != self._carrier):
                try:
                    answer = await swarm.ask(peer, "calls", MAX_PARCEL_SIZE, parcel, wait)
                    if answer is None:
                        raise Unavailable("it carries no calls for this run")
                    reply = read(answer)
                except Refused as refusal:
                    cause = str(swarm.drop(peer, refusal))
                except Unavailable as error:
                    cause = str(error)
                else:
                    self._carrier = "" if peer.key == swarm.owner else peer.key
                    if self.status.activity.startswith(CUT_OFF):
                        self.status.doing(before)
                    return reply
            self.status.doing(f"{CUT_OFF}: {cause}")
            await asyncio.sleep(0.5)

    def _read(self, call: str, kinds: dict[str, type[Record]], answer: bytes) -> Reply:
        """Raises `Refused` for what only the carrier can have done."""
        parcel = open_parcel(answer)
        records = {
            kind: verify(raw, kinds[kind], self.swarm.id, self.swarm.owner)
            for raw in parcel.records
            if (kind := kind_of(raw)) in kinds
        }
        reply = Reply(records, parcel.files)
        refusal = reply.get(Refusal)
        if refusal and (refusal.body.call != call or refusal.body.reason == "damaged"):
            raise Refused("damaged", "the owner did not get the call as it was sent")
        return reply
