"""The run's members: who was invited, who is alive, and what each has earned. No I/O."""

import secrets
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from node.bounded import keep_newest
from node.errors import Refused
from node.protocol.envelope import Signed
from node.protocol.features import upgrade_needed
from node.protocol.pool import HEARTBEAT_SECONDS, Heartbeat, Invite, Receipt, Totals
from node.protocol.run import Run
from trainer.config import PoolConfig
from trainer.pool.trust import Trust

MAX_MEMBERS = 20_000
_DEAD_SECONDS = 3 * HEARTBEAT_SECONDS
_KEPT_RECEIPTS = 16
# Other graders draw other prompts, so each change is a little choice of them.
_MAX_REINVITES = 8


@dataclass
class Member:
    """Stored in the database by these names, so a new field needs a default."""

    invite: Invite
    heartbeat: Heartbeat
    last_seen: float
    subnet: str = ""
    last_request: int = -1
    counts: dict[str, int] = field(default_factory=dict)
    receipts: dict[str, Receipt] = field(default_factory=dict)
    trust: Trust = field(default_factory=Trust)
    submissions: int = 0
    reinvited: int = 0
    slashed: str | None = None
    #: The digest of the submission for which it was slashed.
    evidence: str | None = None
    certified_by_order: bool = False
    #: What the public ledger says of it so far.
    sealed: dict[str, int] = field(default_factory=dict)

    @property
    def totals(self) -> Totals:
        return Totals(**self.counts)

    def count(self, **more: int) -> None:
        for name, number in more.items():
            self.counts[name] = self.counts.get(name, 0) + number

    def note(self, receipt: Receipt) -> Receipt:
        self.receipts[receipt.submission] = receipt
        keep_newest(self.receipts, _KEPT_RECEIPTS)
        return receipt


class Pool:
    """A key is invited at its first heartbeat: any key, unless the rules list some."""

    def __init__(
        self,
        run: Run,
        certified: Collection[str],
        rules: PoolConfig,
        clock: Callable[[], float],
        proven_after: int = 0,
    ) -> None:
        self.members: dict[str, Member] = {}
        #: The keys whose members the database has yet to write.
        self.edited: set[str] = set()
        #: The slashed keys, oldest first.
        self.banned: list[str] = []
        self._graders = run.graders
        self._required = run.required_features
        self._certified = certified
        self._rules = rules
        self._clock = clock
        self._proven_after = proven_after
        self._admitted: Counter[str] = Counter()

    def hear(self, heartbeat: Signed[Heartbeat], subnet: str = "") -> Member:
        key, body = heartbeat.signer, heartbeat.body
        self._check_invited(key)
        if advice := upgrade_needed(self._required, body.features):
            raise Refused("upgrade", advice)
        lack = body.hardware.lacks(self._rules.needs)
        if {"inference", "validator"} & set(body.roles) and lack and key not in self._certified:
            raise Refused("hardware", lack)
        graders = tuple(name for name in self._graders if name in body.rewards)
        if (member := self.members.get(key)) is None:
            if len(self.members) >= MAX_MEMBERS:
                raise Refused("pool-full", f"the pool has its limit of {MAX_MEMBERS} members")
            if subnet and self._admitted[subnet] >= self._rules.max_per_subnet:
                raise Refused(
                    "subnet-full", f"{subnet} has had its {self._admitted[subnet]} admissions"
                )
            self._admitted[subnet] += 1
            invite = Invite(key, secrets.token_hex(32), graders, key in self._certified)
            member = self.members[key] = Member(invite, body, self._clock(), subnet)
            self.edited.add(key)
        elif body.sequence < member.heartbeat.sequence and self.is_alive(key):
            # Once that one is dead, a home that was restored from a backup gets back in.
            raise Refused(
                "replayed", "a newer heartbeat of this key has arrived; is it running twice?"
            )
        elif body.sequence != member.heartbeat.sequence:
            if body.sequence < member.heartbeat.sequence:
                member.last_request = body.sequence
            if graders != member.invite.rewards:
                if member.reinvited == _MAX_REINVITES:
                    raise Refused("changed", "this key has changed its reward functions too often")
                self.edit(key).reinvited += 1
                member.invite = replace(member.invite, rewards=graders)
            member.heartbeat, member.last_seen = body, self._clock()
        return member

    def edit(self, key: str) -> Member:
        """For whoever changes a member's counts, receipts or trust."""
        self.edited.add(key)
        return self.members[key]

    def take_back(self, member: Member) -> None:
        """After a restart. The submissions that were waiting then are gone."""
        key = member.invite.key
        member.invite = replace(
            member.invite, certified=key in self._certified or member.certified_by_order
        )
        self._admitted[member.subnet] += 1
        member.last_seen = self._clock()
        for receipt in [each for each in member.receipts.values() if each.outcome == "pending"]:
            member.note(replace(receipt, outcome="stale", reason="the trainer was restarted"))
        self.members[key] = member
        if member.slashed:
            self.banned.append(key)

    def in_good_standing(self, key: str) -> Member:
        if (member := self.members.get(key)) is None:
            raise Refused("not-invited", "send a heartbeat first")
        self._check_invited(key)
        if member.slashed:
            raise Refused("slashed", member.slashed)
        return member

    def is_alive(self, key: str) -> bool:
        return self._clock() - self.members[key].last_seen < _DEAD_SECONDS

    def is_proven(self, key: str) -> bool:
        return self.members[key].trust.passed >= self._proven_after

    def workers(self) -> list[str]:
        return [
            key
            for key, member in self.members.items()
            if "inference" in member.heartbeat.roles
            and member.invite.rewards
            and not member.slashed
            and self.is_alive(key)
        ]

    def _check_invited(self, key: str) -> None:
        if self._rules.invited and key not in (*self._rules.invited, *self._certified):
            raise Refused("not-invited", f"ask the run's owner to invite the key {key}")
