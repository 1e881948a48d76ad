"""Writes the public ledger: now and then, a signed entry with what has changed in the pool."""

import time
from collections.abc import Iterator

from node.protocol.envelope import Key
from node.protocol.ledger import COUNTS, MAX_EVENTS, Event, LedgerEntry
from node.transfer.blobs import Swarm
from trainer.pool.members import Member, Pool
from trainer.state.database import Ledger

_SEAL_SECONDS = 30.0
_MOST_A_MEMBER = 4


class Chain:
    def __init__(self, swarm: Swarm, key: Key, ledger: Ledger, pool: Pool) -> None:
        self.tip: str | None = None
        self._count = 0
        for raw in ledger.entries():
            self.tip, self._count = swarm.store.put(raw).digest, self._count + 1
        self._swarm = swarm
        self._key = key
        self._ledger = ledger
        self._pool = pool
        self._due = time.monotonic() + _SEAL_SECONDS

    def seal(self, step: int, force: bool = False) -> None:
        if not force and time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SEAL_SECONDS
        events: list[Event] = []
        for key, member in self._pool.members.items():
            if news := list(_news(member, self._pool.is_alive(key))):
                self._pool.edit(key)
                events += news
            if len(events) > MAX_EVENTS - _MOST_A_MEMBER:
                self._append(step, events)
                events = []
        if events:
            self._append(step, events)

    def _append(self, step: int, events: list[Event]) -> None:
        body = LedgerEntry(self._count, self.tip or self._swarm.id, step, tuple(events))
        entry = self._key.sign(body, self._swarm.id)
        self._ledger.append(self._count, entry.raw, self._pool)
        self.tip, self._count = self._swarm.store.put(entry.raw).digest, self._count + 1


def _news(member: Member, alive: bool) -> Iterator[Event]:
    """The events that bring the ledger level with the member, which is marked as sealed."""
    key, before = member.invite.key, member.sealed
    now = {name: member.counts.get(name, 0) for name in COUNTS}
    member.sealed = now | {"alive": int(alive), "slashed": int(bool(member.slashed))}
    if not before:
        yield Event("admitted", key, note=member.heartbeat.name)
    if any(added := [now[name] - before.get(name, 0) for name in COUNTS]):
        yield Event("credited", key, added[0], added[1], added[2])
    if member.slashed and not before.get("slashed"):
        yield Event("slashed", key, note=member.slashed, evidence=member.evidence)
    elif alive != before.get("alive", True) and not member.slashed:
        yield Event("returned" if alive else "dead", key)
