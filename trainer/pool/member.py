"""All that the owner knows of one key."""

from dataclasses import dataclass, field

from node.bounded import keep_newest
from node.protocol.pool import Heartbeat, Invite, Receipt, Totals
from trainer.pool.trust import Trust

_KEPT_RECEIPTS = 16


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
