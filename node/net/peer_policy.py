"""Whom a node trusts, whose records it keeps, and whom it may show its address. No I/O."""

from collections.abc import Callable, Collection

from node.net.blocklist import Blocklist
from node.protocol.envelope import Signed
from node.protocol.peer import NodeRecord
from node.protocol.version import PROTOCOL


class PeerPolicy:
    """The rules about a run's peers that do not depend on how well they serve.

    The owner and the relays that it names are trusted. Any other relay is untrusted.
    """

    def __init__(
        self,
        own_key: str,
        run_id: str,
        owner: str,
        blocklist: Blocklist,
        named_relays: Callable[[], Collection[str]],
        is_shunned: Callable[[str], bool],
    ) -> None:
        #: The keys of the relays that the owner names as its own.
        self.named_relays = named_relays
        #: A key that was put out of a private run must see no more of it, not even as a relay.
        self.shuns = is_shunned
        self._own_key = own_key
        self._run_id = run_id
        self._owner = owner
        self._blocklist = blocklist
        self._only_relays: Collection[str] | None = None
        self._hides_from_workers = False

    def keep_to_relays(self, trusted: Collection[str]) -> None:
        """For an owner that hides. If no key is trusted, any relay will do."""
        self._only_relays = trusted

    def keep_to_owner(self) -> None:
        """For a member whose address no other worker is to learn."""
        self._hides_from_workers = True

    def is_owner(self, key: str) -> bool:
        return key == self._owner

    def is_trusted(self, key: str) -> bool:
        return key == self._owner or key in self.named_relays()

    def accepts(self, record: Signed[NodeRecord]) -> bool:
        """Whether the record may go into the address book."""
        key, body = record.signer, record.body
        if key == self._own_key or self._run_id not in body.runs:
            return False
        if key in self._blocklist.keys or any(map(self._blocklist.has_address, body.hosts)):
            return False
        if body.protocol != PROTOCOL and key != self._owner:
            return False  # Only the owner is asked, whose answer says who should upgrade.
        if self._only_relays is None:
            return True
        return "relay" in body.roles and (not self._only_relays or key in self._only_relays)

    def may_ask(self, record: Signed[NodeRecord], owner_answers: Callable[[], bool]) -> bool:
        key, body = record.signer, record.body
        if self.shuns(key):
            return False
        if self._hides_from_workers and not self.is_trusted(key):
            # Any key may call itself a relay, and a worker that is one too is the last resort.
            if "relay" not in body.roles or self.named_relays():
                return False
            if len(body.roles) > 1 and owner_answers():
                return False
        # A node behind NAT has nothing that the owner needs.
        return not (body.behind_nat and self._own_key == self._owner)
