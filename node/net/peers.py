"""The address book: the peers of one run that this node knows.

`peer_policy.py` says whom it may ask, and `quality.py` who is worth asking.
"""

import math
import random
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Literal

from node.bounded import keep_newest
from node.net.blocklist import Blocklist
from node.net.peer_policy import PeerPolicy
from node.net.progress import Moved
from node.net.quality import PeerQuality, Ranking
from node.protocol.envelope import Signed, verify
from node.protocol.peer import Hardware, NodeRecord, Role
from node.runtime.concurrency import Condition, loop_time

MAX_PEERS = 256
_MAX_DROPPED = 4096
# Nobody finds out by dialling that a peer behind NAT has left, so it is passed on for only so long.
_VOUCHED_SECONDS = 300.0
# Nothing tells the address book when a hole punch is worth another try, or a head names a relay.
_RECONSIDER_SECONDS = 1.0

#: Takes a request's path and body in place of HTTPS.
Tunnel = Callable[[str, bytes | None, Moved], Awaitable[bytes | None]]
#: How peers get to this node: by dialling it, by a hole punch, or not at all.
OwnReach = Literal["dialled", "punched", "none"]


@dataclass(eq=False)
class Peer:
    """Another node, at the address in one of its records. A newer record makes a new `Peer`."""

    record: Signed[NodeRecord]
    quality: PeerQuality = field(default_factory=PeerQuality)
    #: For an owner that has no address.
    tunnel: Tunnel | None = None
    #: Whether a link to it is worth more than one to another peer.
    is_needed: bool = False
    #: Called if it has been failing when a newer record comes, which may have another address.
    on_moved_away: set[Callable[[], None]] = field(default_factory=set)

    @property
    def key(self) -> str:
        return self.record.signer

    @property
    def is_behind_nat(self) -> bool:
        return self.record.body.behind_nat


class Peers:
    """The newest record of each known peer. A key is `in` it while its peer is not failing."""

    def __init__(
        self,
        own_key: str,
        run_id: str,
        owner: str,
        blocklist: Blocklist,
        named_relays: Callable[[], Collection[str]] = tuple,
        may_reach: Callable[[Peer], bool] = lambda _: True,
        is_shunned: Callable[[str], bool] = lambda _: False,
    ) -> None:
        #: Notified when a peer comes, goes, fails, recovers or misses, and of a wish for more.
        self.changes = Condition()
        self.policy = PeerPolicy(own_key, run_id, owner, blocklist, named_relays, is_shunned)
        self.ranking = Ranking(self.policy, on_miss=self.changes.notify)
        self.own_reach: OwnReach = "dialled"
        #: Whether a download could use more peers than are known.
        self.wants_more = False
        self._run_id = run_id
        self._owner = owner
        self._may_reach = may_reach
        self._peers: dict[str, Peer] = {}
        self._dropped: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._peers)

    def __contains__(self, key: str) -> bool:
        return key in self._peers and not self._peers[key].quality.failures

    def knows(self, peer: Peer) -> bool:
        """False once the peer has been dropped, or has a newer record."""
        return self._peers.get(peer.key) is peer

    def add(self, record: Signed[NodeRecord]) -> bool:
        """Whether the record was news."""
        key = record.signer
        if key in self._dropped or not self.policy.accepts(record):
            return False
        known = self._peers.get(key)
        if known and known.record.body.sequence >= record.body.sequence:
            return False
        if not known and len(self._peers) >= MAX_PEERS and not self._make_room(key):
            return False
        peer = Peer(record, self.ranking.renew(key), is_needed=key == self._owner)
        if known and peer.is_behind_nat:
            peer.tunnel = known.tunnel
        if known and known.quality.failures:
            for give_up in known.on_moved_away:
                give_up()
        self._peers[key] = peer
        self.changes.notify()
        return True

    def offer(self, raw: bytes, sender: str = "") -> None:
        record = verify(raw, NodeRecord)
        self.add(record)
        if record.signer == sender and sender in self._peers:
            self._peers[sender].quality.heard_at = loop_time()

    def tunnel_to_owner(self, tunnel: Tunnel) -> None:
        """A blank stands for a record that can be dialled, until there is a newer one."""
        known = self._peers.get(self._owner)
        if known and known.is_behind_nat:
            record = known.record
        else:
            last = known.record.body.sequence if known else -1
            blank = NodeRecord(last, (), 0, "", ("trainer",), (self._run_id,), Hardware(0, 0), "")
            record = Signed(b"", self._run_id, self._owner, blank)
        self._peers[self._owner] = Peer(record, self.ranking.renew(self._owner), tunnel)
        self.changes.notify()

    def succeeded(self, peer: Peer) -> None:
        if peer.quality.failures:
            self.changes.notify()
        peer.quality.succeeded()

    def failed(self, peer: Peer) -> None:
        peer.quality.failed()
        self.changes.notify()

    def drop(self, peer: Peer) -> None:
        """For a peer that sent what no honest one would. It is never asked again."""
        if peer.key == self._owner:
            self.failed(peer)  # The run has no other source, and a bad disk can be mended.
            return
        self._forget(peer.key)
        self._dropped[peer.key] = None
        keep_newest(self._dropped, _MAX_DROPPED)
        self.changes.notify()

    def seek_more(self) -> None:
        if not self.wants_more:
            self.wants_more = True
            self.changes.notify()

    def ready(self, role: Role | None = None) -> list[Peer]:
        """In random order, the peers that may be asked, and are not resting after a failure."""
        now = loop_time()
        peers = [
            peer
            for peer in self._peers.values()
            if role is None or role in peer.record.body.roles
            if peer.quality.rests_until <= now and self._may_ask(peer)
        ]
        random.shuffle(peers)
        return peers

    def owner(self) -> list[Peer]:
        """The owner, if it is ready."""
        peer = self._peers.get(self._owner)
        if peer and peer.quality.rests_until <= loop_time() and self._may_ask(peer):
            return [peer]
        return []

    def towards_owner(self) -> list[Peer]:
        """The routes that are ready, the surest last: untrusted relays, named ones, the owner."""
        relays = sorted(self.ready("relay"), key=lambda peer: self.policy.is_trusted(peer.key))
        return [peer for peer in relays if peer.key != self._owner] + self.owner()

    def next_route_at(self, now: float) -> float:
        """When `towards_owner` may next grow without a word from `changes`. It may be never."""
        soonest = math.inf
        for peer in self._peers.values():
            if peer.key == self._owner or "relay" in peer.record.body.roles:
                if peer.quality.rests_until > now:
                    soonest = min(soonest, peer.quality.rests_until)
                elif not self._may_ask(peer):
                    soonest = min(soonest, now + _RECONSIDER_SECONDS)
        return soonest

    def owners_relays(self) -> tuple[str, ...]:
        """Those that the owner's own record lists."""
        peer = self._peers.get(self._owner)
        return peer.record.body.relays if peer else ()

    def is_dialled(self, key: str) -> bool:
        return key in self and not self._peers[key].is_behind_nat

    def any_answers(self) -> bool:
        return any(not peer.quality.failures for peer in self.ready())

    def serves_behind_nat(self) -> bool:
        """Whether this node is behind NAT, and has not found every peer but the owner out of reach.

        One that has just started has met none. Were it taken for a dead end, the origin would send
        its first pieces a second time.
        """
        others = [peer for key, peer in self._peers.items() if key != self._owner]
        is_cut_off = bool(others) and all(peer.quality.failures for peer in others)
        return self.own_reach == "punched" and not is_cut_off

    def to_pass_on(self, most: int) -> list[bytes]:
        """The owner and relays first. Then those that can be dialled and the others, in turn."""
        since = loop_time() - _VOUCHED_SECONDS
        known = [p for p in self._peers.values() if p.record.raw and not p.quality.failures]
        random.shuffle(known)
        dialled = [peer for peer in known if not peer.is_behind_nat and not peer.tunnel]
        vouched = [
            peer
            for peer in known
            if peer.is_behind_nat and (peer.tunnel or peer.quality.heard_at > since)
        ]
        first = [peer for peer in self.towards_owner()[::-1][:12] if peer in dialled + vouched]
        rest = filter(None, chain.from_iterable(zip_longest(dialled, vouched)))
        return list(dict.fromkeys(peer.record.raw for peer in (*first, *rest)))[:most]

    def _may_ask(self, peer: Peer) -> bool:
        if not self.policy.may_ask(peer.record, self._owner_answers):
            return False
        return bool(peer.tunnel) or self._may_reach(peer)

    def _owner_answers(self) -> bool:
        return self._owner in self and bool(self.owner())

    def _make_room(self, new_key: str) -> bool:
        """A flood of new keys must not push out peers that work."""
        others = [peer for peer in self._peers.values() if not self.policy.is_trusted(peer.key)]
        worst = max(others, key=lambda peer: peer.quality.failures)
        if not worst.quality.failures:
            unproven = [p for p in others if p.is_behind_nat and p.quality.bandwidth is None]
            if unproven:
                worst = min(unproven, key=lambda peer: peer.quality.heard_at)
            elif not self.policy.is_trusted(new_key):
                return False
        self._forget(worst.key)
        return True

    def _forget(self, key: str) -> None:
        self._peers.pop(key, None)
        self.ranking.forget(key)
