"""Nodes of one run with real HTTPS servers on loopback, introduced to each other by hand."""

import asyncio
import base64
import functools
import itertools
import socket
import ssl
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from node.net.blocklist import Blocklist
from node.net.client import Client, open_client
from node.net.contact import Contact
from node.net.rpc import PeerRoute, RpcClient
from node.net.server import Server, open_server
from node.net.uploads import Uploads
from node.protocol.envelope import Key, RunKey, Signed
from node.protocol.fields import Blob, digest_of
from node.protocol.peer import Hardware, NodeRecord, Pass
from node.protocol.pool import (
    Heartbeat,
    Invite,
    Job,
    JobEntry,
    JobRequest,
    LeaseRequest,
    Log,
    Message,
    Submission,
    Verdict,
)
from node.protocol.run import Head, Model, Policy, Recipe, Run, RunId, Sampling, Source
from node.protocol.thresholds import Limits, Thresholds
from node.protocol.version import PROTOCOL
from node.runtime.addresses import Endpoint, Scope
from node.runtime.home import Home
from node.runtime.status import Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints
from node.transfer.store import Store
from sim.virtual.loop import run_virtually
from tests.support.weights import read_files, write_files
from trainer.publishing.publisher import build_publisher
from trainer.service.dispatch import Dispatch
from trainer.state.tickets import Tickets

RECIPE = Recipe(
    Model("test", "0" * 64, "0" * 64, 1, 8, 64),
    "fp32",
    Sampling(2, 1, 1.0),
    (Source("number", 1, 1, Blob.of(b"index")),),
    longest_prompt=5,
)


def node_record(sequence=1, port=1, certificate="0" * 64, roles=(), runs=()):
    return NodeRecord(
        sequence, ("127.0.0.1",), port, certificate, roles, runs, Hardware(1, 1), "0", PROTOCOL
    )


def head_record(sequence, newest=None, base=None, public=True, **fields):
    newest = newest or Policy(0, "0" * 64)
    return Head(sequence, "running", newest, base or newest, public=public, **fields)


def heartbeat(sequence=1):
    return Heartbeat(sequence, "member", (), (), Hardware(1, 1), "", protocol=PROTOCOL)


def job_for(request, file):
    entry = JobEntry(Invite("0" * 64, "0" * 64, (), False), 0, (0,), digest_of(file))
    thresholds = Thresholds(*[Limits(1, 1, 1, 1, 1)] * 2)
    return Job(digest_of(request), "0" * 64, thresholds, False, (entry,))


def virtually(test):
    """Runs an async test on a virtual clock that starts at 0. It can have no sockets."""

    @functools.wraps(test)
    def run(*arguments, **named):
        run_virtually(test(*arguments, **named))

    return run


async def never(*_):
    await asyncio.Event().wait()


class Line:
    """A TCP proxy whose connections share `rate` bytes a second in each direction."""

    def __init__(self, port, rate):
        self.carried = 0
        #: Once it has carried this much, it drops everything without a word.
        self.vanishes_at = float("inf")
        self._port, self._rate = port, rate
        self._turns = asyncio.Lock(), asyncio.Lock()
        self.tasks = set()

    async def connect(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection(
            sock=_narrow(socket.create_connection(("127.0.0.1", self._port)))
        )
        try:
            with suppress(asyncio.CancelledError):
                await asyncio.gather(
                    self._pump(reader, far_writer, self._turns[0]),
                    self._pump(far_reader, writer, self._turns[1]),
                )
        finally:
            writer.close()
            far_writer.close()

    async def _pump(self, reader, writer, turn):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if self.carried >= self.vanishes_at:
                    await never()
                async with turn:
                    await asyncio.sleep(len(data) / self._rate)
                self.carried += len(data)
                writer.write(data)
                await writer.drain()
        if self.carried < self.vanishes_at:
            writer.close()
        else:
            await never()


def _narrow(end):
    """A proxy's own buffers would acknowledge megabytes that it has yet to carry."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    return end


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

    def serve(self, **rpcs):
        """From now on with the `answer` of an owner or the `rpc_queue` of a relay, or neither."""
        self.serving.close()
        self.serving.enter_context(self.server.serving(self.swarm.served_run(self.scope, **rpcs)))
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
        async with self.checkpoints.use(self.swarm.heads.current.snapshot.manifest):
            await self.checkpoints.prune()

    async def get(self, manifest):
        async with self.checkpoints.use(manifest.digest) as folder:
            return read_files(folder)

    def new_caller(self):
        swarm = self.swarm
        self.status = Status(self.key.public, "member")
        route = PeerRoute(swarm.run.signer, swarm.peers, swarm.client, self.status)
        return RpcClient(swarm.run, self.key, itertools.count().__next__, route)

    def peer(self, other):
        (found,) = [peer for peer in self.swarm.peers.ready() if peer.key == other.key.public]
        return found


class Loopback:
    def __init__(self, folder, stack):
        self.folder = folder
        self.key = Key()
        self._stack = stack
        self.define(None)

    def define(self, recipe, members_only=False, is_public=True):
        self.is_public = is_public
        self.run = self.key.sign(Run("test", "0" * 64, recipe, members_only))

    async def owner(self, **options):
        self._home = self._stack.enter_context(Home(self.folder / "owner"))
        self._home.key = self.key
        node = await self.node("trainer", key=self.key, **options)
        node.publisher = self.publisher_of(node)
        return node

    def publisher_of(self, node, **options):
        return build_publisher(
            self._home, node.swarm, node.checkpoints, is_public=self.is_public, **options
        )

    async def node(
        self, role="inference", key=None, rate=None, disk=None, block=(), links=None, base=None
    ):
        """With the key of an earlier node, this is that node after a restart.

        `links` makes its `Links`, from its key, server, scope and blocklist.
        """
        key = key or Key()
        uploads = Uploads(rate)
        blocklist = Blocklist(block)
        home = self.folder / key.public[:8]
        home.mkdir(exist_ok=True)
        enter = self._stack.enter_async_context
        server = await enter(open_server(Endpoint("127.0.0.1", 0), home, uploads, blocklist))
        scope = Scope()
        its_links = await links(key, server, scope, blocklist) if links else None
        client = await enter(open_client(key, uploads, scope, its_links))
        store = Store(home / "store", disk)
        run = RunId(self.run.digest, self.run.signer)
        contact = Contact(run, key.public, client, store.root, blocklist, self.is_public)
        swarm = Swarm(self.run, contact, uploads, store)
        record = node_record(1, server.port, server.certificate, (role,), (self.run.digest,))
        serving = self._stack.enter_context(ExitStack())
        checkpoints = swarm.new_checkpoints(spare=1, base=base)
        signed = key.sign(record)
        node = Node(key, server, client, uploads, scope, swarm, signed, checkpoints, serving)
        return node.serve()

    def answer(self, handler=None):
        """An owner that gives every RPC to `handler`, or else only acknowledges it."""

        async def handle(call):
            return (handler and await handler(call)) or Message()

        kinds = (Heartbeat, JobRequest, Log, LeaseRequest, Submission, Verdict)
        key = RunKey(self.key, self.run.digest)
        return Dispatch(key, {kind.KIND: handle for kind in kinds}).answer

    def tickets(self):
        """Those of the owner's home."""
        return self._stack.enter_context(closing(Tickets(self._home.path, self.key.public)))

    def head(self, sequence, **fields):
        return self.sign(head_record(sequence, public=self.is_public, **fields)).raw

    async def line(self, node, to, rate):
        """From now on `node` reaches the other only over the line that this returns."""
        line = Line(to.server.port, rate)
        listening = _narrow(socket.create_server(("127.0.0.1", 0)))
        server = await asyncio.start_server(line.connect, sock=listening)
        self._stack.callback(server.close)
        self._stack.callback(lambda: [task.cancel() for task in line.tasks])
        record = replace(to.record.body, sequence=2, port=listening.getsockname()[1])
        node.swarm.peers.add(to.key.sign(record))
        return line

    async def stalled_upload(self, to, sent, promised):
        """An RPC from a new key, of which only a part ever comes. Returns what reads its answer."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        reader, writer = await asyncio.open_connection("127.0.0.1", to.server.port, ssl=context)
        self._stack.callback(lambda: writer.transport.abort())
        token = base64.b64encode(Key().sign(Pass(to.server.certificate)).raw).decode()
        start = f"POST /v1/runs/{self.run.digest}/calls HTTP/1.1\r\nHost: peer\r\n"
        headers = f"Authorization: Pass {token}\r\nContent-Length: {promised}\r\n\r\n"
        writer.write((start + headers).encode() + bytes(sent))
        return reader

    def sign(self, body):
        return self.key.sign(body, self.run.digest)


@asynccontextmanager
async def open_loopback(folder):
    async with AsyncExitStack() as stack:
        yield Loopback(folder, stack)
