"""The peers of one run that this node knows, and which of them are worth asking.

As in SHARDCAST, a peer is expected to give its success rate x its bandwidth. Both are moving
averages that start from a probe, and both heal, so that a peer with a bad spell is tried again.
"""

import random
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from node.bounded import keep_newest
from node.net.blocklist import Blocklist
from node.net.flow.progress import Moved
from node.protocol.envelope import Signed, verify
from node.protocol.peer import Hardware, NodeRecord, Role
from node.runtime.concurrency import Changes

MAX_PEERS = 256
_MAX_DROPPED = 4096
_AVERAGING, _HEALING = 0.3, 0.01
_ASSUMED_BANDWIDTH = 1e6
# Anything smaller measures the round trip, and would make a fast peer look slow.
_LEAST_TIMED_SIZE = 32_000
# A peer that was overtaken is asked last for this long. Manifests come one after another, so a
# frozen peer would otherwise cost a wait for many of the steps that a node has to catch up on.
_LAG_SECONDS = 60.0

#: Takes a request's path and body in place of HTTPS.
Tunnel = Callable[[str, bytes | None, Moved], Awaitable[bytes | None]]


@dataclass
class Peer:
    record: Signed[NodeRecord]
    failures: int = 0
    rests_until: float = 0.0
    lags_until: float = 0.0
    success: float = 1.0
    bandwidth: float | None = None
    #: For an owner that has no address.
    tunnel: Tunnel | None = None

    @property
    def key(self) -> str:
        return self.record.signer


class Peers:
    def __init__(
        self,
        own_key: str,
        run_id: str,
        owner: str,
        blocklist: Blocklist,
        clock: Callable[[], float] = time.monotonic,
        named_relays: Callable[[], Collection[str]] = tuple,
    ) -> None:
        #: The keys of the relays that the owner names as its own.
        self.named_relays = named_relays
        #: Notified of a new peer, and of a wish for more.
        self.changes = Changes()
        #: Whether a download could use more peers than are known.
        self.wants_more = False
        self._only_relays: Collection[str] | None = None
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
        if known and known.record.body.sequence >= record.body.sequence:
            return False
        if not known and len(self._peers) >= MAX_PEERS:
            # A flood of new keys must not push out peers that work.
            others = (peer for peer in self._peers.values() if not self.is_trusted(peer.key))
            worst = max(others, key=lambda peer: peer.failures)
            if not worst.failures and not self.is_trusted(key):
                return False
            del self._peers[worst.key]
        self._peers[key] = Peer(record)
        self.changes.notify()
        return True

    def offer(self, raw: bytes) -> None:
        self.add(verify(raw, NodeRecord))

    def seek_more(self) -> None:
        if not self.wants_more:
            self.wants_more = True
            self.changes.notify()

    def keep_to_relays(self, trusted: Collection[str]) -> None:
        """For an owner that hides. If no key is trusted, any relay will do."""
        self._only_relays = trusted

    def _accepts(self, record: Signed[NodeRecord]) -> bool:
        if (trusted := self._only_relays) is None:
            return True
        return "relay" in record.body.roles and (not trusted or record.signer in trusted)

    def tunnel_to_owner(self, tunnel: Tunnel) -> None:
        """The record is a blank, which is never passed on, and which any real one replaces."""
        blank = NodeRecord(-1, (), 0, "", ("trainer",), (self._run_id,), Hardware(0, 0), "")
        self._peers[self._owner] = Peer(
            Signed(b"", self._run_id, self._owner, blank), tunnel=tunnel
        )
        self.changes.notify()

    def ready(self, role: Role | None = None) -> list[Peer]:
        """In random order, the peers that are not resting after a failure."""
        now = self._clock()
        peers = [
            peer
            for peer in self._peers.values()
            if peer.rests_until <= now and (role is None or role in peer.record.body.roles)
        ]
        random.shuffle(peers)
        return peers

    def any_answers(self) -> bool:
        return any(not peer.failures for peer in self._peers.values())

    def towards_owner(self) -> list[Peer]:
        """The surest come last: strangers, then those that it names, then the owner."""
        relays = sorted(self.ready("relay"), key=lambda peer: self.is_trusted(peer.key))
        return [peer for peer in relays if peer.key != self._owner] + self.owner()

    def owner(self) -> list[Peer]:
        return [peer for peer in self.ready() if peer.key == self._owner]

    def succeeded(self, peer: Peer) -> None:
        peer.failures, peer.rests_until = 0, 0.0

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
        if (peer := self._peers.get(key)) is None:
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
