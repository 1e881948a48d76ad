"""Nodes of one run with real HTTPS servers on loopback, introduced to each other by hand."""

from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass

from node.net.blocklist import Blocklist
from node.net.client import Client, open_client
from node.net.server import Server, open_server
from node.net.uploads import Uploads
from node.protocol.envelope import Key, Signed
from node.protocol.fields import Blob
from node.protocol.peer import Hardware, NodeRecord
from node.protocol.run import Head, Model, Policy, Recipe, Run, Sampling, Source
from node.runtime.addresses import Endpoint, Scope
from node.runtime.home import Home
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints
from node.transfer.store import Store
from tests.support.weights import read_files, write_files
from trainer.publishing.publisher import build_publisher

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
    client: Client
    uploads: Uploads
    scope: Scope
    swarm: Swarm
    record: Signed
    checkpoints: Checkpoints
    serving: ExitStack

    def serve(self, **calls):
        """From now on with the `answer` of an owner or the `call_queue` of a relay, or neither."""
        self.serving.close()
        self.serving.enter_context(self.server.serving(self.swarm.site(self.scope, **calls)))
        return self

    def meets(self, *others):
        for other in others:
            self.swarm.peers.offer(other.record.raw)
            if other.swarm.heads.signed:
                self.swarm.heads.offer(other.swarm.heads.signed.raw)
        return self

    async def publish(self, files, step):
        """The owner publishes a checkpoint of these names and contents."""
        folder = write_files(self.swarm.store.root.parent / "next", files)
        manifest = await self.publisher.add(folder, step)
        self.publisher.announce()
        await self.keep_up()
        return manifest

    async def keep_up(self):
        async with self.checkpoints.use(self.swarm.heads.current.base.manifest):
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
        node.publisher = build_publisher(home, node.swarm, node.checkpoints)
        return node

    async def node(self, role="inference", key=None, rate=None, disk=None, block=()):
        """With the key of an earlier node, this is that node after a restart."""
        key, uploads, blocklist = key or Key(), Uploads(rate), Blocklist(block)
        home = self.folder / key.public[:8]
        home.mkdir(exist_ok=True)
        enter = self._stack.enter_async_context
        server = await enter(open_server(Endpoint("127.0.0.1", 0), home, uploads, blocklist))
        client = await enter(open_client(key, uploads, scope := Scope()))
        swarm = Swarm(self.run, key.public, client, uploads, Store(home / "store", disk), blocklist)
        record = node_record(1, server.port, server.certificate, (role,), (self.run.digest,))
        parts = (swarm, key.sign(record), swarm.new_checkpoints(spare=1), ExitStack())
        return Node(key, server, client, uploads, scope, *parts).serve()

    def sign(self, body):
        return self.key.sign(body, self.run.digest)


@asynccontextmanager
async def open_loopback(folder):
    async with AsyncExitStack() as stack:
        yield Loopback(folder, stack)
