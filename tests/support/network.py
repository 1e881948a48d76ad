"""Nodes of one run with real HTTPS servers on loopback, introduced to each other by hand."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from node.net.blocklist import Blocklist
from node.net.client import open_client
from node.net.server import Server, open_server
from node.net.uploads import Uploads
from node.protocol.envelope import Key, Signed
from node.protocol.fields import Blob
from node.protocol.peer import Hardware, NodeRecord
from node.protocol.run import Head, Model, Policy, Recipe, Run, Sampling, Source
from node.runtime.addresses import Endpoint
from node.runtime.home import Home
from node.transfer.blobs import Swarm
from node.transfer.checkpoints import Checkpoints
from node.transfer.store import Store
from tests.support.weights import read_files, write_files
from trainer.publishing.publisher import Publisher

RECIPE = Recipe(
    Model("test", "0" * 64, "0" * 64, 1, 8, 64),
    "fp32",
    Sampling(2, 1, 1.0),
    (Source("number", 1, 1, Blob.of(b"index")),),
    longest_prompt=5,
)


def node_record(sequence=1, port=1, certificate="0" * 64, roles=(), runs=()):
    return NodeRecord(sequence, ("127.0.0.1",), port, certificate, roles, runs, Hardware(1, 1), "0")


def head_record(sequence, newest=None, base=None):
    newest = newest or Policy(0, "0" * 64)
    return Head(sequence, "running", newest, base or newest)


@dataclass
class Node:
    key: Key
    server: Server
    swarm: Swarm
    record: Signed
    checkpoints: Checkpoints

    def meets(self, *others):
        for other in others:
            self.swarm.offer_peer(other.record.raw)
            if other.swarm.signed_head:
                self.swarm.offer_head(other.swarm.signed_head.raw)
        return self

    async def publish(self, files, step):
        """The owner publishes a checkpoint of these names and contents."""
        folder = write_files(self.swarm.store.root.parent / "next", files)
        manifest = await self.publisher.add(folder, step)
        self.publisher.announce()
        await self.keep_up()
        return manifest

    async def keep_up(self):
        async with self.checkpoints.use(self.swarm.head.base.manifest):
            await self.checkpoints.prune()

    async def get(self, manifest):
        async with self.checkpoints.use(manifest.digest) as folder:
            return read_files(folder)

    def peer(self, other):
        (found,) = [peer for peer in self.swarm.peers.ready() if peer.key == other.key.public]
        return found


class Loopback:
    def __init__(self, folder, stack):
        self.folder = folder
        self.key = Key()
        self._stack = stack
        self.define(None)

    def define(self, recipe, members_only=False):
        self.run = self.key.sign(Run("test", "0" * 64, recipe, members_only))

    async def owner(self, **options):
        home = self._stack.enter_context(Home(self.folder / "owner"))
        home.key = self.key
        node = await self.node("trainer", key=self.key, **options)
        node.publisher = Publisher(node.swarm, home, node.checkpoints)
        return node

    async def node(self, role="inference", key=None, rate=None, disk=None, block=()):
        """With the key of an earlier node, this is that node after a restart."""
        key, uploads, blocklist = key or Key(), Uploads(rate), Blocklist(block)
        home = self.folder / key.public[:8]
        home.mkdir(exist_ok=True)
        enter = self._stack.enter_async_context
        server = await enter(open_server(Endpoint("127.0.0.1", 0), home, uploads, blocklist))
        client = await enter(open_client(key, uploads))
        swarm = Swarm(self.run, key.public, client, Store(home / "store", disk), blocklist)
        server.swarm = swarm
        record = node_record(1, server.port, server.certificate, (role,), (self.run.digest,))
        return Node(key, server, swarm, key.sign(record), Checkpoints(swarm, spare=1))

    def sign(self, body):
        return self.key.sign(body, self.run.digest)


@asynccontextmanager
async def open_loopback(folder):
    async with AsyncExitStack() as stack:
        yield Loopback(folder, stack)
