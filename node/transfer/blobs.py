"""Small things that are found by their digest: manifests, task pages and ledger entries."""

import asyncio
import time

from node.errors import Refused, Unavailable
from node.net.client import RunClient
from node.net.peers import Peer, Peers
from node.protocol.envelope import Signed, verify
from node.protocol.fields import digest_of, short
from node.protocol.manifest import Manifest
from node.protocol.run import Model, Run
from node.runtime.concurrency import Condition, task_group
from node.runtime.disk import wait_for_room
from node.transfer.catalog import Catalog
from node.transfer.store import Store

_HEDGE_SECONDS = 1.0


class Blobs:
    def __init__(
        self, run: Signed[Run], store: Store, catalog: Catalog, peers: Peers, client: RunClient
    ) -> None:
        self._run = run
        self._store = store
        self._catalog = catalog
        self._peers = peers
        self._client = client
        self._manifest_lock = asyncio.Lock()

    async def get(self, digest: str, limit: int) -> bytes:
        """A task page or ledger entry: from the store, or downloaded into it and served on."""
        data = await asyncio.to_thread(self._store.get, digest)
        if data is None:
            data = await self._download(digest, limit)
            await self._keep(data)
        return data

    async def manifest(self, digest: str, kind: type[Manifest] = Manifest) -> Signed[Manifest]:
        async with self._manifest_lock:
            manifest = self._catalog.get(digest)
            if manifest is None:
                raw = await self._download(digest, Manifest.LIMIT)
                manifest = verify(raw, kind, self._run.digest, self._run.signer)
                if recipe := self._run.body.recipe:
                    _check_pins(manifest.body, recipe.model)
                await self._keep(raw)
                self._catalog.add(manifest)
        return manifest

    async def _keep(self, data: bytes) -> None:
        await wait_for_room(lambda: asyncio.to_thread(self._store.put, data), self._store.root)

    async def _download(self, digest: str, limit: int) -> bytes:
        """Ask one peer after another. A slow one is not waited for, but may still win."""
        found: list[bytes] = []
        causes, answers = ["no peer has it"], Condition()

        async def ask(peer: Peer) -> None:
            try:
                data = await self._client.ask(peer, f"blobs/{digest}", limit)
                if data is not None:
                    if digest_of(data) != digest:
                        wrong = Refused("wrong-shard", f"what it sent is not {short(digest)}")
                        raise self._client.drop(peer, wrong)
                    found.append(data)
            except Unavailable as error:
                causes.append(str(error))
            answers.notify()

        async with task_group() as group:
            tasks: dict[asyncio.Task[None], tuple[Peer, float]] = {}
            for peer in self._whom_to_ask():
                tasks[group.create_task(ask(peer))] = peer, time.monotonic()
                await answers.next(_HEDGE_SECONDS)
                if found:
                    break
            while not found and (pending := [task for task in tasks if not task.done()]):
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task, (peer, started) in tasks.items():
                if task.cancel() and time.monotonic() - started >= _HEDGE_SECONDS:
                    self._peers.overtaken(peer)
        if not found:
            raise Unavailable(f"cannot get {short(digest)}: {causes[-1]}")
        return found[0]

    def _whom_to_ask(self) -> list[Peer]:
        anyone = self._peers.ready()
        order = {p.key: p for p in anyone[:2] + self._peers.towards_owner()[-4:] + anyone[2:12]}
        return sorted(order.values(), key=self._peers.lags)


def _check_pins(manifest: Manifest, model: Model) -> None:
    hashes = {file.name: file.sha256 for file in manifest.files}
    if (hashes.get("config.json"), hashes.get("tokenizer.json")) != (model.config, model.tokenizer):
        raise Refused("wrong-model", "the manifest's config or tokenizer is not the run's")
