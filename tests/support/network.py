"""Nodes of one run with real HTTPS servers on loopback, introduced to each other by hand."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from node.dht.addresses import Endpoint
from node.protocol.envelope import Key, Signed
from node.protocol.fields import Blob, digest_of
from node.protocol.peer import Hardware, NodeRecord
from node.protocol.run import Head, Model, Policy, Recipe, Run, Sampling, Source
from node.transfer.client import open_client
from node.transfer.server import Server, open_server
from node.transfer.store import Store
from node.transfer.swarm import Swarm
from trainer.coordinator import THRESHOLDS

CONFIG, TOKENIZER = b'{"model_type": "llama"}', b"{}"
RECIPE = Recipe(
    Model("test", digest_of(CONFIG), digest_of(TOKENIZER), 1, 8),
    "fp32",
    Sampling(2, 1, 1.0),
    (Source("number", 1, 1, Blob.of(b"index")),),
)


def node_record(sequence=1, port=1, certificate="0" * 64, roles=(), runs=()):
    return NodeRecord(sequence, ("127.0.0.1",), port, certificate, roles, runs, Hardware(1, 1), "0")


def head_record(sequence, newest=None, base=None):
    newest = newest or Policy(0, "0" * 64)
    return Head(sequence, "running", newest, base or newest, (), THRESHOLDS["fp32"])


@dataclass
class Node:
    key: Key
    server: Server
    swarm: Swarm
    record: Signed

    def meets(self, *others):
        for other in others:
            self.swarm.offer_peer(other.record.raw)
        return self

    def peer(self, other):
        (found,) = [peer for peer in self.swarm.peers.ready() if peer.key == other.key.public]
        return found


class Loopback:
    def __init__(self, folder, stack):
        self.folder = folder
        self.key = Key()
        self._stack = stack
        self.define(RECIPE)

    def define(self, recipe):
        self.run = self.key.sign(Run("test", "0" * 64, recipe))

    async def owner(self):
        return await self.node("trainer", key=self.key)

    async def node(self, role="inference", key=None):
        key = key or Key()
        home = self.folder / key.public[:8]
        home.mkdir(exist_ok=True)
        server = await self._stack.enter_async_context(open_server(Endpoint("127.0.0.1", 0), home))
        client = await self._stack.enter_async_context(open_client(key))
        server.swarm = Swarm(self.run, key.public, client, Store(home / "store"))
        record = node_record(1, server.port, server.certificate, (role,), (self.run.digest,))
        return Node(key, server, server.swarm, key.sign(record))

    def sign(self, body):
        return self.key.sign(body, self.run.digest)


@asynccontextmanager
async def open_loopback(folder):
    async with AsyncExitStack() as stack:
        yield Loopback(folder, stack)
