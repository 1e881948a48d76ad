"""All that the owner knows of one key."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from node.bounded import keep_newest
from node.errors import Refused
from node.protocol.fields import digest_of, encode, short
from node.protocol.findings import Check
from node.protocol.peer import Role
from node.protocol.pool import PRACTICE, Heartbeat, Invite, Receipt, Totals
from node.protocol.thresholds import Thresholds
from trainer.pool.membership.practice import Practice
from trainer.pool.membership.trust import Trust

if TYPE_CHECKING:  # `publish` keeps members too, and must not load pyarrow.
    from node.proof.rollouts import Group

_KEPT_RECEIPTS = 16
# Each is a practice in which the key risks nothing.
_MAX_SETUPS = 8
_PRACTISED: tuple[Role, ...] = ("inference", "validator")


@dataclass
class Member:
    """One key in the pool. It is stored by these names, so a new field needs a default."""

    invite: Invite
    heartbeat: Heartbeat
    last_seen: float
    subnet: str = ""
    #: For each kind of request for work, the sequence number of the last.
    last_requests: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    receipts: dict[str, Receipt] = field(default_factory=dict)
    trust: Trust = field(default_factory=Trust)
    submissions: int = 0
    verdicts: int = 0
    reinvited: int = 0
    slashed: str | None = None
    #: The digest of the submission for which it was slashed.
    evidence: str | None = None
    #: And of the checkpoint that a replay of it needs.
    evidence_policy: str | None = None
    certified_by_order: bool = False
    #: What the public ledger says of it so far.
    sealed: dict[str, int] = field(default_factory=dict)
    #: Which of the run's bans was this key's last, counted from 1.
    ban_number: int = 0
    #: The graders of its last invite, if the owner changed them while it may have been at work.
    earlier_graders: tuple[str, ...] | None = None
    #: The step and slot after the furthest that it has sent. What lies before may be a replay.
    furthest: tuple[int, int] = (0, 0)
    #: By setup and role. A member that was stored with none passes with the first setup it names.
    practices: dict[str, dict[Role, Practice]] | None = None
    #: The thresholds that the owner has ordered for its sake.
    widened: Thresholds | None = None
    #: The check that it was slashed for, and whether that was only the last of many marginal ones.
    slashed_for: Check = Check.NONE
    slashed_in_sequence: bool = False
    #: The `device` whose gradients were found wrong, and how.
    faulty_device: str = ""
    faulty_for: str = ""
    #: Whether any of its heartbeats has come from a node that could work.
    has_been_ready: bool = True

    @property
    def fault(self) -> str:
        """Why its present device is not relied on for gradients or verdicts, if it is not."""
        return self.faulty_for if self.faulty_for and self.faulty_device == self.device else ""

    @property
    def device(self) -> str:
        """Changes when it comes to compute with something else."""
        return short(
            digest_of(encode((self.invite.key, self.heartbeat.hardware.gpu, self.heartbeat.setup)))
        )

    @property
    def failures(self) -> list[Practice]:
        by_setup = (self.practices or {}).values()
        return [each for by_role in by_setup for each in by_role.values() if each.failure]

    def practice(self, role: Role, setup: str) -> Practice:
        if self.practices is None:
            return Practice(has_passed=True)
        return self.practices.setdefault(setup, {}).setdefault(role, Practice())

    def take_setup(self, heartbeat: Heartbeat) -> None:
        """Raises `Refused` if it may not work with the one that this heartbeat names."""
        if self.practices is None:
            passed = {role: Practice(has_passed=True) for role in _PRACTISED}
            self.practices = {heartbeat.setup: passed} if heartbeat.setup else None
        elif len({*self.practices, heartbeat.setup} - {""}) > _MAX_SETUPS:
            raise Refused(
                PRACTICE,
                f"this key has had {_MAX_SETUPS} other engines or devices in this run; "
                "go back to one of them, or start with another --home",
            )
        else:
            by_role = self.practices.setdefault(heartbeat.setup, {})
            for role in by_role.keys() & heartbeat.roles:
                by_role[role].check()

    @property
    def totals(self) -> Totals:
        return Totals(**self.counts)

    def count(self, **more: int) -> None:
        for name, number in more.items():
            self.counts[name] = self.counts.get(name, 0) + number

    def credit(self, groups: Sequence["Group"]) -> None:
        """Count groups that it has generated or checked."""
        self.count(accepted=len(groups), credit=sum(each.token_count for each in groups))

    def note(self, receipt: Receipt) -> Receipt:
        self.receipts[receipt.submission] = receipt
        keep_newest(self.receipts, _KEPT_RECEIPTS)
        return receipt
