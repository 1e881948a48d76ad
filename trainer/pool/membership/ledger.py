"""Writes the ledger: now and then, a signed entry with what has changed in the pool. No I/O."""

from collections.abc import Callable, Iterable, Iterator

from node.protocol.envelope import RunKey, Signed
from node.protocol.fields import digest_of
from node.protocol.ledger import COUNTS, MAX_EVENTS, Event, LedgerEntry
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool

_SEAL_SECONDS = 30.0
_MOST_A_MEMBER = 4
# Every node keeps each entry twice, in its copy and in its store. In a large pool, news of credit
# and of deaths therefore waits until it fits in this many bytes a second, which is 10 MB a day.
_BYTES_A_SECOND = 115


class Ledger:
    """Signs the chain of entries, from the last of `entries` on.

    `keep` must have made an entry durable by the time that it returns.
    """

    def __init__(
        self,
        key: RunKey,
        pool: Pool,
        entries: Iterable[bytes],
        keep: Callable[[Signed[LedgerEntry]], None],
        clock: Callable[[], float],
    ) -> None:
        self.tip: str | None = None
        self._count = 0
        for raw in entries:
            self.tip, self._count = digest_of(raw), self._count + 1
        self._key = key
        self._pool = pool
        self._keep = keep
        self._clock = clock
        self._due = self._paid_until = clock() + _SEAL_SECONDS

    def seal(self, step: int, force: bool = False) -> None:
        """Slashes and pardons never wait for more than one interval, since peers act on them."""
        if not force and self._clock() < self._due:
            return
        now = self._clock()
        self._due = now + _SEAL_SECONDS
        tells_all = force or now >= self._paid_until
        events: list[Event] = []
        for key, member in self._pool.members.items():
            is_urgent = bool(member.slashed) != bool(member.sealed.get("slashed"))
            if (tells_all or is_urgent) and (news := [*_news(member, self._pool.is_alive(key))]):
                self._pool.edit(key)
                events += news
            if len(events) > MAX_EVENTS - _MOST_A_MEMBER:
                self._append(step, events)
                events = []
        if events:
            self._append(step, events)

    def _append(self, step: int, events: list[Event]) -> None:
        body = LedgerEntry(self._count, self.tip or self._key.run, step, tuple(events))
        entry = self._key.sign(body)
        self._keep(entry)
        self.tip, self._count = entry.digest, self._count + 1
        self._paid_until = max(self._paid_until, self._clock()) + len(entry.raw) / _BYTES_A_SECOND


def _news(member: Member, alive: bool) -> Iterator[Event]:
    """The events that bring the ledger level with the member, which is marked as sealed."""
    key, before = member.invite.key, member.sealed
    now = {name: member.counts.get(name, 0) for name in COUNTS}
    member.sealed = now | {"alive": int(alive), "slashed": int(bool(member.slashed))}
    if not before:
        yield Event("admitted", key, note=member.heartbeat.name)
    added = [now[name] - before.get(name, 0) for name in COUNTS]
    if any(added):
        yield Event("credited", key, added[0], added[1], added[2])
    if member.slashed and not before.get("slashed"):
        yield Event("slashed", key, note=member.slashed, evidence=member.evidence)
    elif before.get("slashed") and not member.slashed:
        yield Event("returned", key, note="pardoned", pardoned=True)
        member.sealed["alive"] = 1  # As readers will take it. The next entry says if it is not.
    elif alive != before.get("alive", True) and not member.slashed:
        yield Event("returned" if alive else "dead", key)
