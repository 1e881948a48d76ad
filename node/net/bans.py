"""The keys that a run's owner has put out, which no peer serves."""

from node.net.heads import Heads
from node.protocol.ledger import LedgerEntry


class Bans:
    """The banned keys. The head names the latest at once, and the ledger has them all."""

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._in_ledger: set[str] = set()

    def __contains__(self, key: object) -> bool:
        head = self._heads.signed
        return key in self._in_ledger or (head is not None and key in head.body.banned)

    @property
    def invites_from(self) -> int:
        return self._heads.signed.body.invites_from if self._heads.signed else 0

    def note(self, entry: LedgerEntry) -> None:
        """Entries must come in their order."""
        for event in entry.events:
            if event.kind == "slashed":
                self._in_ledger.add(event.key)
            elif event.pardoned:
                self._in_ledger.discard(event.key)
