"""The peers of one run that this node knows, and which of them are worth asking.

As in SHARDCAST, a peer is expected to give its success rate x its bandwidth. Both are moving
averages that start from a probe, and both heal, so that a peer with a bad spell is tried again.
"""

import math
import random
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Literal

from node.bounded import keep_newest
from node.net.blocklist import Blocklist
from node.net.progress import Moved
from node.protocol.envelope import Signed, verify
from node.protocol.peer import Hardware, NodeRecord, Role
from node.protocol.version import PROTOCOL
from node.runtime.concurrency import Condition

MAX_PEERS = 256
_MAX_DROPPED = 4096
_AVERAGING, _HEALING = 0.3, 0.01
_ASSUMED_BANDWIDTH = 1e6
# Anything smaller measures the round trip, and would make a fast peer look slow.
_LEAST_TIMED_SIZE = 32_000
# A peer that was overtaken is asked last for this long. Manifests come one after another, so a
# frozen peer would otherwise cost a wait for many of the steps that a node has to catch up on.
_LAG_SECONDS = 60.0
# Nobody finds out by dialling that an unreached peer has left, so it is passed on for only so long.
_VOUCHED_SECONDS = 300.0

#: Takes a request's path and body in place of HTTPS.
Tunnel = Callable[[str, bytes | None, Moved], Awaitable[bytes | None]]


@dataclass(eq=False)
class Peer:
    record: Signed[NodeRecord]
    failures: int = 0
    rests_until: float = 0.0
    lags_until: float = 0.0
    success: float = 1.0
    bandwidth: float | None = None
    #: For an owner that has no address.
    tunnel: Tunnel | None = None
    #: Whether a link to it is worth more than one to another peer.
    is_needed: bool = False
    #: When it last answered, or brought its own record.
    heard_at: float = -math.inf
    #: Called if it has been failing when a newer record comes, which may have another address.
    on_moved_away: set[Callable[[], None]] = field(default_factory=set)

    @property
    def key(self) -> str:
        return self.record.signer

    @property
    def is_behind_nat(self) -> bool:
        return self.record.body.behind_nat


class Peers:
    def __init__(
        self,
        own_key: str,
        run_id: str,
        owner: str,
        blocklist: Blocklist,
        clock: Callable[[], float] = time.monotonic,
        named_relays: Callable[[], Collection[str]] = tuple,
        may_reach: Callable[[Peer], bool] = lambda _: True,
        is_shunned: Callable[[str], bool] = lambda _: False,
    ) -> None:
        #: How peers get to this node: by dialling it, by a meeting, or not at all.
        self.own_reach: Literal["dialled", "met", "none"] = "dialled"
        #: The keys of the relays that the owner names as its own.
        self.named_relays = named_relays
        #: Notified of a new peer, and of a wish for more.
        self.changes = Condition()
        #: Whether a download could use more peers than are known.
        self.wants_more = False
        self._only_relays: Collection[str] | None = None
        self._is_shy = False
        self._may_reach = may_reach
        self._is_shunned = is_shunned
        self._own_key = own_key
        self._run_id = run_id
        self._owner = owner
        self._blocklist = blocklist
        self._clock = clock
        self._peers: dict[str, Peer] = {}
        self._dropped: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._peers)

    def __contains__(self, key: str) -> bool:
        return key in self._peers and not self._peers[key].failures

    def knows(self, peer: Peer) -> bool:
        """False once the peer has been dropped, or has a newer record."""
        return self._peers.get(peer.key) is peer

    def shuns(self, key: str) -> bool:
        """A key that was put out of a private run must see no more of it, not even as a relay."""
        return self._is_shunned(key)

    def is_owner(self, key: str) -> bool:
        return key == self._owner

    def is_trusted(self, key: str) -> bool:
        return key == self._owner or key in self.named_relays()

    def add(self, record: Signed[NodeRecord]) -> bool:
        """Whether the record was news."""
        key, known = record.signer, self._peers.get(record.signer)
        if key == self._own_key or key in self._dropped:
            return False
        if key in self._blocklist.keys or any(map(self._blocklist.has_address, record.body.hosts)):
            return False
        if self._run_id not in record.body.runs or not self._accepts(record):
            return False
        if record.body.protocol != PROTOCOL and key != self._owner:
            return False  # Only the owner is asked, whose answer says who should upgrade.
        if known and known.record.body.sequence >= record.body.sequence:
            return False
        peer = Peer(record, is_needed=key == self._owner)
        if not known and len(self._peers) >= MAX_PEERS and not self._make_room(peer):
            return False
        if known and peer.is_behind_nat:
            peer.tunnel = known.tunnel
        for give_up in known.on_moved_away if known and known.failures else ():
            give_up()
        self._peers[key] = peer
        self.changes.notify()
        return True

    def _make_room(self, new: Peer) -> bool:
        """A flood of new keys must not push out peers that work."""
        others = [peer for peer in self._peers.values() if not self.is_trusted(peer.key)]
        worst = max(others, key=lambda peer: peer.failures)
        unproven = [peer for peer in others if peer.is_behind_nat and peer.bandwidth is None]
        if not worst.failures and unproven:
            worst = min(unproven, key=lambda peer: peer.heard_at)
        elif not worst.failures and not self.is_trusted(new.key):
            return False
        del self._peers[worst.key]
        return True

    def offer(self, raw: bytes, sender: str = "") -> None:
        record = verify(raw, NodeRecord)
        self.add(record)
        if record.signer == sender and sender in self._peers:
            self._peers[sender].heard_at = self._clock()

    def to_pass_on(self, most: int) -> list[bytes]:
        """The owner and relays first. Then those that can be dialled and the others, in turn."""
        now = self._clock()
        known = [peer for peer in self._peers.values() if peer.record.raw and not peer.failures]
        random.shuffle(known)
        dialled = [peer for peer in known if not peer.is_behind_nat and not peer.tunnel]
        vouched = [
            peer
            for peer in known
            if peer.is_behind_nat
            if peer.tunnel or now - peer.heard_at < _VOUCHED_SECONDS
        ]
        first = [peer for peer in self.towards_owner()[::-1][:12] if peer in dialled + vouched]
        rest = filter(None, chain(*zip_longest(dialled, vouched)))
        return list(dict.fromkeys(peer.record.raw for peer in (*first, *rest)))[:most]

    def seek_more(self) -> None:
        if not self.wants_more:
            self.wants_more = True
            self.changes.notify()

    def keep_to_relays(self, trusted: Collection[str]) -> None:
        """For an owner that hides. If no key is trusted, any relay will do."""
        self._only_relays = trusted

    def keep_to_owner(self) -> None:
        """For a member whose address no other worker is to learn."""
        self._is_shy = True

    def _may_ask(self, peer: Peer) -> bool:
        if self.shuns(peer.key):
            return False
        if self._is_shy and not self.is_trusted(peer.key):
            # Any key may call itself a relay, and a worker that is one too is the last resort.
            roles = peer.record.body.roles
            if "relay" not in roles or self.named_relays():
                return False
            if len(roles) > 1 and self._owner in self and self.owner():
                return False
        if peer.is_behind_nat and self._own_key == self._owner:
            return False  # It has nothing that the owner needs.
        return bool(peer.tunnel) or self._may_reach(peer)

    def _accepts(self, record: Signed[NodeRecord]) -> bool:
        trusted = self._only_relays
        if trusted is None:
            return True
        return "relay" in record.body.roles and (not trusted or record.signer in trusted)

    def tunnel_to_owner(self, tunnel: Tunnel) -> None:
        """A blank stands for a record that can be dialled, until there is a newer one."""
        known = self._peers.get(self._owner)
        if known and known.is_behind_nat:
            record = known.record
        else:
            last = known.record.body.sequence if known else -1
            blank = NodeRecord(last, (), 0, "", ("trainer",), (self._run_id,), Hardware(0, 0), "")
            record = Signed(b"", self._run_id, self._owner, blank)
        self._peers[self._owner] = Peer(record, tunnel=tunnel)
        self.changes.notify()

    def ready(self, role: Role | None = None) -> list[Peer]:
        """In random order, the peers that may be asked, and are not resting after a failure."""
        now = self._clock()
        peers = [
            peer
            for peer in self._peers.values()
            if peer.rests_until <= now and (role is None or role in peer.record.body.roles)
            if self._may_ask(peer)
        ]
        random.shuffle(peers)
        return peers

    def is_dialled(self, key: str) -> bool:
        return key in self and not self._peers[key].is_behind_nat

    def has_met_any(self) -> bool:
        """Whether this node is unreached, but in touch with a peer other than the owner."""
        others = (peer for peer in self._peers.values() if peer.key != self._owner)
        return self.own_reach == "met" and any(
            peer.heard_at > -math.inf and not peer.failures for peer in others
        )

    def any_answers(self) -> bool:
        return any(not peer.failures for peer in self.ready())

    def towards_owner(self) -> list[Peer]:
        """The surest come last: strangers, then those that it names, then the owner."""
        relays = sorted(self.ready("relay"), key=lambda peer: self.is_trusted(peer.key))
        return [peer for peer in relays if peer.key != self._owner] + self.owner()

    def owner(self) -> list[Peer]:
        peer = self._peers.get(self._owner)
        return [peer] if peer and peer.rests_until <= self._clock() and self._may_ask(peer) else []

    def owners_relays(self) -> tuple[str, ...]:
        """Those that the owner's own record lists."""
        return peer.record.body.relays if (peer := self._peers.get(self._owner)) else ()

    def succeeded(self, peer: Peer) -> None:
        peer.failures, peer.rests_until, peer.heard_at = 0, 0.0, self._clock()

    def delivered(self, peer: Peer, size: int, seconds: float) -> None:
        """Note a piece or a probe that came whole."""
        if size < _LEAST_TIMED_SIZE:
            return
        rate = size / max(seconds, 1e-6)
        before = peer.bandwidth or rate
        peer.bandwidth = before + _AVERAGING * (rate - before)
        peer.success += _AVERAGING * (1 - peer.success)
        for other in self._peers.values():
            other.success = min(1.0, other.success + _HEALING)
            if other.bandwidth is not None and other.bandwidth < peer.bandwidth:
                other.bandwidth += _HEALING * (peer.bandwidth - other.bandwidth)

    def speed(self, key: str) -> float:
        """The bytes a second to expect. Always positive."""
        peer = self._peers.get(key)
        if peer is None:
            return 1.0
        return max(1.0, peer.success * (peer.bandwidth or _ASSUMED_BANDWIDTH))

    def overtaken(self, peer: Peer) -> None:
        """Another, which was asked later, answered first."""
        peer.lags_until = self._clock() + _LAG_SECONDS

    def lags(self, peer: Peer) -> bool:
        return peer.lags_until > self._clock()

    def failed(self, peer: Peer) -> None:
        peer.success *= 1 - _AVERAGING
        if peer.rests_until <= self._clock():  # Requests that fail together count once.
            peer.rests_until = self._clock() + 2 ** min(peer.failures, 5)
            peer.failures += 1

    def drop(self, peer: Peer) -> None:
        """For a peer that sent what no honest one would. It is never asked again."""
        if peer.key == self._owner:
            self.failed(peer)  # The run has no other source, and a bad disk can be mended.
            return
        self._peers.pop(peer.key, None)
        self._dropped[peer.key] = None
        keep_newest(self._dropped, _MAX_DROPPED)
