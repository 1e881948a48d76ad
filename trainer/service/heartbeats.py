"""The answer to a heartbeat: the member's invite, its status, and the head."""

import logging
from collections.abc import Callable

from node.net.heads import Heads
from node.protocol.diagnosis import Diagnosis
from node.protocol.envelope import RunKey, verify
from node.protocol.fields import MAX_SENTENCE, short
from node.protocol.pool import Heartbeat, MemberStatus, Message
from node.protocol.version import PROTOCOL
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.service.dispatch import IncomingRpc

log = logging.getLogger(__name__)


class Heartbeats:
    """Answers heartbeats. `on_change` hears of new and returning keys."""

    def __init__(
        self,
        key: RunKey,
        heads: Heads,
        pool: Pool,
        commands: Commands,
        on_change: Callable[[], None] = lambda: None,
        activity: Callable[[], str] = str,
        diagnosis: Callable[[], Diagnosis | None] = lambda: None,
    ) -> None:
        self._key = key
        self._heads = heads
        self._pool = pool
        self._commands = commands
        self._on_change = on_change
        self._activity = activity
        self._diagnosis = diagnosis

    async def answer(self, rpc: IncomingRpc) -> Message:
        heartbeat = verify(rpc.record, Heartbeat, self._key.run)
        key, roles = heartbeat.signer, heartbeat.body.roles
        known = self._pool.members.get(key)
        was_here = known and self._pool.is_alive(key) and known.heartbeat.roles == roles
        has_changed = not known or known.heartbeat.phase != heartbeat.body.phase
        is_replay = known and heartbeat.body.sequence <= known.heartbeat.sequence
        member = self._pool.hear(heartbeat, rpc.subnet)
        if not is_replay and (has_changed or not was_here):
            _tell_of(heartbeat.body, key)
        commands = () if is_replay else self._commands.take(key)
        if commands or has_changed or not was_here:
            self._on_change()
        receipts = tuple(member.receipts.values())
        is_told = self._heads.is_public or not member.slashed
        activity = self._activity()[:MAX_SENTENCE] if is_told else ""
        diagnosis = self._diagnosis() if is_told else None
        member_status = MemberStatus(
            heartbeat.digest,
            member.totals,
            receipts,
            member.slashed,
            commands,
            activity,
            PROTOCOL,
            diagnosis and diagnosis.for_members(),
        )
        head = (self._heads.signed.raw,) if self._heads.signed and is_told else ()
        invite = self._pool.invite_to_send(member)
        return Message((self._key.sign(invite).raw, self._key.sign(member_status).raw, *head))


def _tell_of(heartbeat: Heartbeat, key: str) -> None:
    who = f"{heartbeat.name} (key {short(key)})"
    match heartbeat.phase:
        case "ready":
            log.info("invited %s for %s", who, ", ".join(heartbeat.roles) or "fetching")
        case "declined":
            log.info("%s has declined the run: %s", who, heartbeat.declines)
        case "paused":
            log.info("%s is paused", who)
