"""Kademlia's iterative lookup, with deadlines, and the operations that are built on it.

A peer that is slow to answer is passed over, though its answer counts if it comes in time.
The messages are those of libp2p's specification. Runs under trio.
"""

import hashlib
import math
from collections.abc import Callable, Iterable
from contextlib import suppress

import trio
from libp2p.kad_dht.common import BUCKET_SIZE
from libp2p.kad_dht.pb.kademlia_pb2 import Message, Record
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo, info_from_p2p_addr
from multiaddr import Multiaddr

from node.bounded import keep_newest
from node.dht.entries import sequence_of
from node.dht.libp2p_host import Libp2pHost, key_of
from node.errors import Refused

_PARALLEL = 6
# A record is stored on the nearest 20 peers, and read from this many of the nearest that answer.
_READ_FROM = 8
_SLOW_SECONDS = 1.0
_REQUEST_SECONDS = 10.0
_LOOKUP_SECONDS = 8.0
_SHUN_SECONDS = 10.0
_MAX_SHUNNED = 1024
_MAX_CANDIDATES = 256
# A provider must have an address, although only its key is used.
_NOWHERE = Multiaddr("/ip4/0.0.0.0/tcp/0")
_Type = Message.MessageType


class Lookups:
    """The requests that this node makes of the DHT."""

    def __init__(self, host: Libp2pHost, nursery: trio.Nursery) -> None:
        self._host = host
        self._nursery = nursery
        self._table = host.kademlia.routing_table
        self._shunned: dict[ID, float] = {}

    async def greet(self, addresses: Iterable[str], given_by_user: bool) -> bool:
        """Whether any of these peers answered.

        A peer is asked once with all its addresses, or a dead one would get it shunned at the rest.
        """
        peers = [each for each in _by_peer(addresses) if str(each.peer_id) != self._host.peer_id]
        if given_by_user:
            self._host.entries |= {peer.peer_id: peer for peer in peers}
        answers = []

        async def ask(peer: PeerInfo) -> None:
            answers.append(await self._ask(peer, self._find_self()) is not None)

        async with trio.open_nursery() as nursery:
            for peer in peers:
                nursery.start_soon(ask, peer)
        return any(answers)

    async def start_afresh(self) -> None:
        """After a change of address, which is why every connection and peer has failed."""
        await self._host.hang_up_all()
        self._shunned.clear()

    async def explore(self) -> None:
        await self._walk(self._find_self(), BUCKET_SIZE)

    async def known(self, limit: int) -> list[str]:
        """The addresses of the routing table's peers."""
        peers = map(self._table.get_peer_info, self._table.get_peer_ids()[:limit])
        return [f"{_bare(p.addrs[0])}/p2p/{p.peer_id}" for p in peers if p and p.addrs]

    async def get(self, key: str, thorough: bool) -> bytes | None:
        """The valid record with the highest sequence number that any peer gave in time."""
        own = self._host.kademlia.value_store.get(key.encode())
        values = {bytes(own.value)} if own else set()
        request = Message(type=_Type.GET_VALUE, key=key.encode())
        width = _READ_FROM if thorough else 0
        await self._walk(request, width, lambda answer: values.add(answer.record.value))
        valid = []
        for value in values:
            with suppress(Refused):
                valid.append((sequence_of(key, value), value))
        return max(valid)[1] if valid else None

    async def put(self, key: str, value: bytes) -> None:
        name = key.encode()
        store = self._host.kademlia.value_store
        own = store.get(name)
        if not own or sequence_of(key, own.value) <= sequence_of(key, value):
            store.put_record(name, Record(key=name, value=value))
        request = Message(type=_Type.PUT_VALUE, key=name, record=Record(key=name, value=value))
        await self._tell(Message(type=_Type.GET_VALUE, key=name), request)

    async def provide(self, topic: str) -> None:
        name = _multihash(topic)
        own = PeerInfo(self._host.libp2p.get_id(), self._host.addresses or [_NOWHERE])
        self._host.kademlia.provider_store.add_provider(name, own)
        provider = Message.Peer(id=own.peer_id.to_bytes(), addrs=[a.to_bytes() for a in own.addrs])
        request = Message(type=_Type.ADD_PROVIDER, key=name, providerPeers=[provider])
        await self._tell(Message(type=_Type.FIND_NODE, key=name), request)

    async def providers(self, topic: str, thorough: bool) -> list[str]:
        """Public keys."""
        name = _multihash(topic)
        ids = [p.peer_id.to_bytes() for p in self._host.kademlia.provider_store.get_providers(name)]
        await self._walk(
            Message(type=_Type.GET_PROVIDERS, key=name),
            _READ_FROM if thorough else 0,
            lambda answer: ids.extend(each.id for each in answer.providerPeers[:BUCKET_SIZE]),
        )
        keys = [key_of(ID(each)) for each in dict.fromkeys(ids)]
        return [key for key in keys if key][: 2 * BUCKET_SIZE]

    async def _tell(self, search: Message, news: Message) -> None:
        nearest = await self._walk(search, BUCKET_SIZE)
        with trio.move_on_after(2 * _SLOW_SECONDS):
            async with trio.open_nursery() as nursery:
                for peer in nearest:
                    nursery.start_soon(self._ask, peer, news)

    async def _walk(
        self, request: Message, width: int, read: Callable[[Message], object] = lambda _: None
    ) -> list[PeerInfo]:
        """Ask until the nearest `width` that are alive have answered, and return those.

        The bootstraps are always asked too. A trainer that hides talks to no other peer.
        """
        entries = self._host.entries
        target = _position(request.key)
        nearest = self._table.find_local_closest_peers(request.key, 2 * BUCKET_SIZE)
        peers = {each: info for each in nearest if (info := self._table.get_peer_info(each))}
        peers |= entries
        asked: dict[ID, float] = {}
        answered: dict[ID, bool] = {}
        news = trio.lowlevel.ParkingLot()

        async def ask(peer: PeerInfo) -> None:
            answer = await self._ask(peer, request)
            if answer is not None:
                read(answer)
                for each in answer.closerPeers[: BUCKET_SIZE + 1]:
                    if len(peers) < _MAX_CANDIDATES and not self._host.gate.bootstraps_only:
                        with suppress(Exception):  # The address parser's errors are of many kinds.
                            info = PeerInfo(ID(each.id), [Multiaddr(a) for a in each.addrs[:8]])
                            if info.addrs and str(info.peer_id) != self._host.peer_id:
                                peers.setdefault(info.peer_id, info)
            answered[peer.peer_id] = answer is not None
            news.unpark_all()

        def wanted(ids: list[ID]) -> list[ID]:
            ids.sort(key=lambda each: _position(each.to_bytes()) ^ target)
            return ids[:width] + [each for each in ids[width:] if each in entries]

        with trio.move_on_after(_LOOKUP_SECONDS):
            while True:
                now = trio.current_time()
                open_ = {p: at for p, at in asked.items() if p not in answered}
                prompt = {p: at for p, at in open_.items() if now < at + _SLOW_SECONDS}
                fresh = [p for p in peers if p not in asked and self._shunned.get(p, 0) <= now]
                best = wanted([*fresh, *prompt, *(p for p, ok in answered.items() if ok)])
                if all(each in answered for each in best) and (len(best) > 1 or not open_):
                    break
                for peer in [p for p in best if p not in asked][: _PARALLEL - len(prompt)]:
                    asked[peer] = prompt[peer] = now
                    self._nursery.start_soon(ask, peers[peer])
                with trio.move_on_at(min(prompt.values(), default=math.inf) + _SLOW_SECONDS):
                    await news.park()
        return [peers[each] for each in wanted([p for p, ok in answered.items() if ok])]

    async def _ask(self, peer: PeerInfo, request: Message) -> Message | None:
        with trio.move_on_after(_REQUEST_SECONDS) as waiting, suppress(Exception):
            answer = await self._host.ask(peer, request)
            self._shunned.pop(peer.peer_id, None)
            self._nursery.start_soon(self._host.note, peer)  # A full bucket pings its oldest.
            return answer
        # A peer refuses a record by resetting the stream, which says nothing of its health.
        if request.type not in (_Type.PUT_VALUE, _Type.ADD_PROVIDER):
            self._table.remove_peer(peer.peer_id)
            self._shunned.pop(peer.peer_id, None)
            self._shunned[peer.peer_id] = trio.current_time() + _SHUN_SECONDS
            keep_newest(self._shunned, _MAX_SHUNNED)
            if waiting.cancelled_caught:
                await self._host.hang_up(peer.peer_id)
        return None

    def _find_self(self) -> Message:
        return Message(type=_Type.FIND_NODE, key=self._host.libp2p.get_id().to_bytes())


def _by_peer(addresses: Iterable[str]) -> list[PeerInfo]:
    peers: dict[ID, PeerInfo] = {}
    for address in dict.fromkeys(addresses):
        with suppress(Exception):  # A remembered address may be damaged, in many ways.
            info = info_from_p2p_addr(Multiaddr(address))
            peers.setdefault(info.peer_id, PeerInfo(info.peer_id, [])).addrs.extend(info.addrs)
    return list(peers.values())


def _position(name: bytes) -> int:
    return int.from_bytes(hashlib.sha256(name).digest())


def _multihash(topic: str) -> bytes:
    """Other implementations take only a multihash as a topic."""
    return b"\x12\x20" + hashlib.sha256(topic.encode()).digest()


def _bare(address: Multiaddr) -> str:
    return str(address).partition("/p2p/")[0]
