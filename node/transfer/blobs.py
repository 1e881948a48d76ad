"""One run as one node sees it: the newest head, the peers, and the bytes that it holds."""

import asyncio
import logging
from contextlib import suppress

from node.bounded import keep_newest
from node.errors import Busy, Refused, Unavailable, UserError
from node.net.blocklist import Blocklist
from node.net.client import Client
from node.net.peers import Peer, Peers
from node.net.uploads import Seeding
from node.protocol.envelope import Signed, verify
from node.protocol.fields import digest_of, short
from node.protocol.manifest import Manifest, Part
from node.protocol.peer import NodeRecord
from node.protocol.run import Head, Model, Recipe, Run
from node.runtime.concurrency import Changes, task_group
from node.runtime.files import write_atomically
from node.transfer.catalog import Catalog
from node.transfer.store import Store

_HEDGE_SECONDS = 1.0
_MAX_SEEDINGS = 16

log = logging.getLogger(__name__)


class Swarm:
    def __init__(
        self, run: Signed[Run], own_key: str, client: Client, store: Store, blocklist: Blocklist
    ) -> None:
        self.run = run
        self.id = run.digest
        self.owner = run.signer
        self.store = store
        self.is_owner = own_key == self.owner
        self.catalog = Catalog(store.manifests())
        self.peers = Peers(own_key, self.id, self.owner, blocklist)
        self.signed_head: Signed[Head] | None = None
        #: Notified of a new head or peer.
        self.changes = Changes()
        #: Notified of new pieces in the store.
        self.arrivals = Changes()
        #: Whether a download could use more peers than are known.
        self.wants_peers = False
        self.client = client
        self._manifest_lock = asyncio.Lock()
        self._seedings: dict[tuple[str, Part], Seeding] = {}
        # A peer must not get to replay an older head just because this node has restarted.
        self._floor = 0
        with suppress(OSError, Refused):
            stored = (store.root / "head").read_bytes()
            self._floor = verify(stored, Head, self.id, self.owner).body.sequence

    @property
    def recipe(self) -> Recipe:
        if self.run.body.recipe is None:
            raise UserError(f"run {short(self.id)} only publishes checkpoints; relay or fetch it")
        return self.run.body.recipe

    @property
    def head(self) -> Head:
        if self.signed_head is None:
            raise Unavailable("no peer has given the run's head yet")
        return self.signed_head.body

    @property
    def sequence(self) -> int:
        return self.signed_head.body.sequence if self.signed_head else -1

    def newest_held(self) -> int | None:
        """The newest step that is here, whole or as a delta."""
        whole = self.store.models()
        steps = [
            each.body.step
            for digest, each in self.catalog.manifests.items()
            if digest in whole or (whole and all(self.store.has(b.digest) for b in each.body.delta))
        ]
        return max(steps, default=None)

    def offer_head(self, raw: bytes) -> bool:
        """Take the head if it is the owner's and newer. Returns whether it was newer."""
        head = verify(raw, Head, self.id, self.owner)
        if head.body.sequence <= self.sequence or head.body.sequence < self._floor:
            return False
        if not self.signed_head or self.head.newest != head.body.newest:
            with suppress(OSError):
                write_atomically(self.store.root / "head", raw, durable=False)
        self.signed_head = head
        self.changes.notify()
        return True

    def offer_peer(self, raw: bytes) -> None:
        if self.peers.add(verify(raw, NodeRecord)):
            self.changes.notify()

    async def head_after(self, sequence: int, seconds: float | None = None) -> bool:
        return await self.changes.until(lambda: self.sequence > sequence, seconds)

    async def ask(
        self, peer: Peer, path: str, limit: int, body: bytes | None = None, wait: float = 0
    ) -> bytes | None:
        """`Client.request` under this run, keeping note of how the peer behaves."""
        try:
            if peer.tunnel:
                answer = await peer.tunnel(path, body)
            else:
                answer = await self.client.request(
                    peer, f"runs/{self.id}/{path}", limit, body, wait
                )
        except Busy:
            raise
        except Unavailable:
            self.peers.failed(peer)
            raise
        except Refused as refusal:
            raise self.drop(peer, refusal) from refusal
        self.peers.succeeded(peer)
        return answer

    def drop(self, peer: Peer, refusal: Refused) -> Unavailable:
        log.warning("dropped peer %s: %s", short(peer.key), refusal)
        self.peers.drop(peer)
        return Unavailable(f"peer {short(peer.key)}: {refusal}")

    async def blob(self, digest: str, limit: int) -> bytes:
        """A manifest or task page: from the store, or downloaded into it and served on."""
        data = await asyncio.to_thread(self.store.get, digest)
        if data is None:
            data = await self._download(digest, limit)
            await asyncio.to_thread(self.store.put, data)
        return data

    async def manifest(self, digest: str) -> Signed[Manifest]:
        async with self._manifest_lock:
            if digest not in self.catalog.manifests:
                raw = await self._download(digest, Manifest.LIMIT)
                manifest = verify(raw, Manifest, self.id, self.owner)
                if recipe := self.run.body.recipe:
                    _check_pins(manifest.body, recipe.model)
                await asyncio.to_thread(self.store.put, raw)
                self.catalog.manifests[digest] = manifest
        return self.catalog.manifests[digest]

    def seeding(self, digest: str, part: Part) -> Seeding | None:
        """The owner's note of what it has sent of this part; None on every other node."""
        if self.is_owner and (digest, part) not in self._seedings:
            self._seedings[digest, part] = Seeding(len(self.catalog.pieces(digest, part)))
            keep_newest(self._seedings, _MAX_SEEDINGS)
        return self._seedings.get((digest, part))

    async def _download(self, digest: str, limit: int) -> bytes:
        """Ask one peer after another. A slow one is not waited for, but may still win."""
        found: list[bytes] = []
        causes, answers = ["no peer has it"], Changes()

        async def ask(peer: Peer) -> None:
            try:
                data = await self.ask(peer, f"blobs/{digest}", limit)
                if data is not None:
                    if digest_of(data) != digest:
                        wrong = Refused("wrong-shard", f"what it sent is not {short(digest)}")
                        raise self.drop(peer, wrong)
                    found.append(data)
            except Unavailable as error:
                causes.append(str(error))
            answers.notify()

        anyone = self.peers.ready()
        order = {p.key: p for p in anyone[:2] + self.peers.towards_owner()[-4:] + anyone[2:12]}
        async with task_group() as group:
            tasks = []
            for peer in order.values():
                tasks.append(group.create_task(ask(peer)))
                await answers.next(_HEDGE_SECONDS)
                if found:
                    break
            while not found and (pending := [task for task in tasks if not task.done()]):
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
        if not found:
            raise Unavailable(f"cannot get {short(digest)}: {causes[-1]}")
        return found[0]

    def seek_peers(self) -> None:
        if not self.wants_peers:
            self.wants_peers = True
            self.changes.notify()


def _check_pins(manifest: Manifest, model: Model) -> None:
    hashes = {file.name: file.sha256 for file in manifest.files}
    if (hashes.get("config.json"), hashes.get("tokenizer.json")) != (model.config, model.tokenizer):
        raise Refused("wrong-model", "the manifest's config or tokenizer is not the run's")
