"""The answer to a node that asks to join: the run's record, its head, and an invite."""

import logging

from node.errors import Refused, UserError
from node.net.heads import Heads
from node.protocol.envelope import RunKey, Signed, verify
from node.protocol.fields import short
from node.protocol.peer import NodeRecord
from node.protocol.pool import Acknowledgement, Message
from node.protocol.run import Run
from node.protocol.tickets import Join
from node.protocol.version import PROTOCOL, upgrade_needed
from trainer.pool.membership.members import Pool
from trainer.service.dispatch import IncomingRpc
from trainer.state.tickets import Tickets

log = logging.getLogger(__name__)


class Admission:
    """Lets in the keys that show a ticket, or need none."""

    def __init__(
        self, key: RunKey, run: Signed[Run], heads: Heads, pool: Pool, tickets: Tickets
    ) -> None:
        self._key = key
        self._run = run
        self._heads = heads
        self._pool = pool
        self._tickets = tickets
        for holder in tickets.holders():
            pool.admit(holder.key, holder.is_certified)

    async def answer(self, rpc: IncomingRpc) -> Message:
        join = verify(rpc.record, Join, self._key.run)
        if advice := upgrade_needed(join.body.protocol, PROTOCOL):
            raise Refused("upgrade", advice)
        self._let_in(join.signer, join.body.name, join.body.proof)
        replies = (Acknowledgement(join.digest), self._pool.visitors_invite(join.signer))
        head = (self._heads.signed.raw,) if self._heads.signed else ()
        return Message((*(self._key.sign(each).raw for each in replies), *head), (self._run.raw,))

    def admits_relay(self, record: Signed[NodeRecord]) -> bool:
        """Whether a key that offers itself in the DHT, where anyone can, may be a relay."""
        try:
            self._let_in(record.signer, "relay", record.body.proof)
        except Refused:
            return False
        return True

    def _let_in(self, key: str, name: str, proof: str | None) -> None:
        pool = self._pool
        member = pool.members.get(key)
        if member and member.slashed:
            raise Refused("slashed", member.slashed)
        if proof:
            try:
                self._redeem(key, name, proof)
            except Refused as refusal:
                if not pool.may_join(key):
                    raise
                log.info("%s (key %s) is let in without its ticket: %s", name, short(key), refusal)
        pool.check_may_join(key)

    def _redeem(self, key: str, name: str, proof: str) -> None:
        try:
            holder = self._tickets.redeem(key, name, proof)
        except UserError as error:  # A full disk, perhaps. The node asks again.
            log.warning("cannot admit %s (key %s): %s", name, short(key), error)
            raise Refused("busy", "the owner cannot record a new member just now") from error
        if self._pool.admit(key, holder.is_certified):
            what = "certified" if holder.is_certified else "admitted"
            log.info("%s %s (key %s) with ticket %d", what, name, short(key), holder.ticket)
