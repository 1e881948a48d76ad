"""The owner's end of every call, and its answer to heartbeats. See `node.protocol.pool`."""

import logging
from collections.abc import Awaitable, Callable

from node.errors import Refused
from node.protocol.envelope import Key, Record, kind_of, verify
from node.protocol.fields import MAX_SENTENCE, digest_of, encode, short
from node.protocol.pool import Heartbeat, Parcel, Refusal, Standing, open_parcel
from node.transfer.blobs import Swarm
from trainer.pool.members import Pool

#: Takes a call's unverified record, and its files.
Handler = Callable[[bytes, tuple[bytes, ...]], Awaitable[Parcel]]

log = logging.getLogger(__name__)


class Reception:
    """`filled_by` gives a key's filled slots, and `on_arrival` hears of new and returning keys."""

    def __init__(
        self,
        swarm: Swarm,
        key: Key,
        pool: Pool,
        filled_by: Callable[[str], dict[int, int]] = lambda _: {},
        on_arrival: Callable[[], None] = lambda: None,
    ) -> None:
        self.handlers: dict[str, Handler] = {}
        #: By key, what its next heartbeat is told to do.
        self.orders: dict[str, set[str]] = {}
        self._swarm = swarm
        self._key = key
        self._pool = pool
        self._filled_by = filled_by
        self._on_arrival = on_arrival

    async def answer(self, data: bytes, subnet: str = "") -> bytes:
        """Whatever a stranger sends gets a signed reply, if only a refusal."""
        raw = data
        try:
            parcel = open_parcel(data)
            raw = parcel.records[0] if parcel.records else b""
            if (kind := kind_of(raw)) == Heartbeat.KIND:
                return encode(self._heartbeat(raw, subnet))
            if kind not in self.handlers:
                raise Refused("wrong-kind", f"this run takes no {kind[:32]!r} calls")
            reply = await self.handlers[kind](raw, parcel.files)
        except Refused as refusal:
            log.info("refused a call: %s", refusal)
            detail = refusal.detail[:MAX_SENTENCE]
            reply = Parcel(self._signed(Refusal(digest_of(raw), refusal.reason, detail)))
        return encode(reply)

    def _signed(self, *bodies: Record) -> tuple[bytes, ...]:
        return tuple(self._key.sign(body, self._swarm.id).raw for body in bodies)

    def _heartbeat(self, raw: bytes, subnet: str) -> Parcel:
        heartbeat = verify(raw, Heartbeat, self._swarm.id)
        key, roles = heartbeat.signer, heartbeat.body.roles
        known = self._pool.members.get(key)
        was_here = known and self._pool.is_alive(key) and known.heartbeat.roles == roles
        is_replay = known and heartbeat.body.sequence <= known.heartbeat.sequence
        member = self._pool.hear(heartbeat, subnet)
        if not was_here:
            doing = ", ".join(roles) or "fetching"
            log.info("invited %s (key %s) for %s", heartbeat.body.name, short(key), doing)
        orders = () if is_replay else tuple(self.orders.pop(key, ()))
        if orders or not was_here:
            self._on_arrival()
        receipts, filled = tuple(member.receipts.values()), self._filled_by(key)
        standing = Standing(
            heartbeat.digest, member.totals, filled, receipts, member.slashed, orders
        )
        head = (self._swarm.signed_head.raw,) if self._swarm.signed_head else ()
        return Parcel(self._signed(member.invite, standing) + head)
