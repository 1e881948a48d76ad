"""The run's members: who was invited, who is alive, and what each has earned. No I/O."""

import secrets
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from node.errors import Refused
from node.protocol.envelope import Signed
from node.protocol.pool import HEARTBEAT_SECONDS, Heartbeat, Invite, Receipt, Totals
from trainer.trust import Trust

MAX_MEMBERS = 20_000
_DEAD_SECONDS = 3 * HEARTBEAT_SECONDS
_KEPT_RECEIPTS = 16


@dataclass
class Member:
    invite: Invite
    heartbeat: Heartbeat
    last_seen: float
    last_request: int = -1
    counts: Counter[str] = field(default_factory=Counter)
    receipts: dict[str, Receipt] = field(default_factory=dict)
    trust: Trust = field(default_factory=Trust)
    submissions: int = 0
    slashed: str | None = None

    @property
    def totals(self) -> Totals:
        return Totals(**self.counts)

    def note(self, receipt: Receipt) -> Receipt:
        self.receipts[receipt.submission] = receipt
        if len(self.receipts) > _KEPT_RECEIPTS:
            del self.receipts[next(iter(self.receipts))]
        return receipt


class Pool:
    """A key is invited at its first heartbeat: any key, unless `invited` lists some."""

    def __init__(
        self,
        rewards: Collection[str],
        certified: Collection[str],
        invited: Collection[str],
        clock: Callable[[], float],
    ) -> None:
        self.members: dict[str, Member] = {}
        self._rewards = rewards
        #: The slashed keys, oldest first.
        self.banned: list[str] = []
        self._certified = certified
        self._invited = invited
        self._clock = clock

    def hear(self, heartbeat: Signed[Heartbeat]) -> Member:
        key, body = heartbeat.signer, heartbeat.body
        if (member := self.members.get(key)) is None:
            if self._invited and key not in self._invited and key not in self._certified:
                raise Refused("not-invited", f"ask the run's owner to invite the key {key}")
            if len(self.members) >= MAX_MEMBERS:
                raise Refused("pool-full", f"the pool has its limit of {MAX_MEMBERS} members")
            rewards = tuple(name for name in self._rewards if name in body.rewards)
            invite = Invite(key, secrets.token_hex(32), rewards, key in self._certified)
            member = self.members[key] = Member(invite, body, self._clock())
        elif body.sequence < member.heartbeat.sequence:
            raise Refused("replayed", "a newer heartbeat of this key has arrived")
        elif body.sequence > member.heartbeat.sequence:
            member.heartbeat, member.last_seen = body, self._clock()
        return member

    def in_good_standing(self, key: str) -> Member:
        if (member := self.members.get(key)) is None:
            raise Refused("not-invited", "send a heartbeat first")
        if member.slashed:
            raise Refused("slashed", member.slashed)
        return member

    def is_alive(self, key: str) -> bool:
        return self._clock() - self.members[key].last_seen < _DEAD_SECONDS

    def workers(self) -> list[str]:
        return [
            key
            for key, member in self.members.items()
            if "inference" in member.heartbeat.roles
            and member.invite.rewards
            and not member.slashed
            and self.is_alive(key)
        ]
