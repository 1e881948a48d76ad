"""One machine of the virtual swarm: `node.transfer.download` and its server, without the I/O."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from node.errors import Busy
from node.net.blocklist import Blocklist
from node.net.peers import Peer, Peers
from node.net.uploads import MAX_OPEN_SIZE
from node.protocol.envelope import Signed
from node.protocol.peer import Hardware, NodeRecord
from node.protocol.version import PROTOCOL
from node.transfer.neighbours import Neighbours
from node.transfer.schedule import Schedule
from node.transfer.seeding import Seeding
from sim.broadcast.links import Uplink
from sim.clock import Clock

ORIGIN = "origin"
# How often a download with nothing to ask for looks at its neighbours again.
_POLL_SECONDS = 0.25


@dataclass
class World:
    clock: Clock
    shards: int
    shard_size: int
    rng: random.Random
    hosts: dict[str, "VirtualHost"]
    on_end: Callable[["VirtualHost"], None]


class VirtualHost:
    """Rates are in bytes a second. `latency` is its share of a round trip."""

    def __init__(self, world: World, key: str, up: float, down: float, latency: float) -> None:
        self.key = key
        self.down = down
        self.latency = latency
        self.uplink = Uplink(world.clock, up)
        self.serves, self.is_dialled, self.lies, self.is_gone = True, True, False, False
        self.has = (1 << world.shards) - 1 if key == ORIGIN else 0
        self.record = Signed(
            b"", "", key, NodeRecord(0, (), 0, "", (), ("",), Hardware(0, 0), "", PROTOCOL)
        )
        self._world, self._clock = world, world.clock
        self._seeding = Seeding(world.shards, lambda: world.clock.now) if key == ORIGIN else None
        self._clients: dict[tuple[str, int], VirtualHost] = {}
        self._firsts: set[tuple[str, int]] = set()
        self._peers = Peers(key, "", ORIGIN, Blocklist(), lambda: world.clock.now)
        sizes = [world.shard_size] * world.shards
        self._schedule = Schedule(sizes, (1 << world.shards) - 1, self._peers.speed, world.rng)
        self._choice = Neighbours(self._peers, self._schedule, 0.0)
        self._watched: dict[str, Peer] = {}
        self._down_free = 0.0

    def start(self, known: list["VirtualHost"], delay: float) -> None:
        for host in known:
            self._peers.add(host.record)
        self._clock.after(delay + self.latency, self._poll)

    def leave(self) -> None:
        if self._schedule.missing and not self.is_gone:
            self._world.on_end(self)
        self.is_gone = True
        for name, client in list(self._clients.items()):
            self._stop_sending(name)
            client._lose(self.key, name[1])

    def _poll(self) -> None:
        if self._schedule.missing and not self.is_gone:
            for key in self._choice.to_drop(self._watched, self._clock.now):
                self._part_with(key)
            self._watched |= {peer.key: peer for peer in self._choice.to_add(self._watched)}
            for key in self._watched:
                host = self._world.hosts[key]
                self._schedule.offer(key, (1 << self._world.shards) - 1 if host.lies else host.has)
            self._ask()
            self._clock.after(_POLL_SECONDS * (4 if self._schedule.is_full else 1), self._poll)

    def _ask(self) -> None:
        while not self.is_gone and (choice := self._schedule.next(self._clock.now)):
            source = self._world.hosts[choice[0]]
            serve = partial(source._serve, self, self._watched[source.key], choice[1])
            self._clock.after(self.latency + source.latency, serve)

    def _serve(self, client: "VirtualHost", peer: Peer, piece: int) -> None:
        asked = client._schedule.requests.get((self.key, piece))
        if asked is None:
            return
        if self.is_gone:
            client._lose(self.key, piece)
            return
        try:
            if (len(self.uplink) + 1) * self._world.shard_size > MAX_OPEN_SIZE:
                raise Busy
            if self._seeding and self._seeding.take(piece, passes_on=client.serves):
                self._firsts.add((client.key, piece))
        except Busy:
            client._schedule.deferred(self.key, piece, self._clock.now)
            client._ask()
            return

        def sent() -> None:
            del self._clients[name]
            self._note_end(name, is_whole=True)
            client._down_free = max(client._down_free, asked) + self._world.shard_size / client.down
            wait = max(0.0, client._down_free - self._clock.now)
            self._clock.after(wait, partial(client._receive, peer, piece, asked))

        self._clients[name := (client.key, piece)] = client
        self.uplink.start(name, self._world.shard_size, sent)

    def _receive(self, peer: Peer, piece: int, asked: float) -> None:
        if (peer.key, piece) not in self._schedule.requests or self.is_gone:
            return
        if self._world.hosts[peer.key].lies:
            self._peers.drop(peer)
            self._lose(peer.key, piece)
            return
        self._peers.delivered(peer, self._world.shard_size, self._clock.now - asked)
        for key in self._schedule.received(piece):
            if key != peer.key:
                self._world.hosts[key]._stop_sending((self.key, piece))
        self.has |= 1 << piece
        if self._schedule.missing:
            self._ask()
        else:
            self._world.on_end(self)

    def _lose(self, key: str, piece: int) -> None:
        self._schedule.failed(key, piece)
        if key in self._watched:
            self._peers.failed(self._watched[key])
        self._part_with(key)

    def _part_with(self, key: str) -> None:
        self._schedule.forget(key)
        self._watched.pop(key, None)

    def _stop_sending(self, name: tuple[str, int]) -> None:
        if self._clients.pop(name, None):
            self.uplink.cancel(name)
            self._note_end(name, is_whole=False)

    def _note_end(self, name: tuple[str, int], is_whole: bool) -> None:
        if self._seeding and name in self._firsts:
            self._firsts.remove(name)
            self._seeding.left(name[1], is_whole)
