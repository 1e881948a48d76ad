"""Small things that are found by their digest: manifests, task pages and ledger entries."""

import asyncio

from node.errors import Refused, Unavailable
from node.net.client import PeerClient
from node.net.hedging import Attempt, HedgedRequest
from node.net.peers import Peers
from node.protocol.envelope import Signed, verify
from node.protocol.fields import digest_of, short
from node.protocol.manifest import Manifest
from node.protocol.run import Model, Run
from node.runtime.concurrency import loop_time
from node.runtime.disk import wait_for_room
from node.transfer.catalog import Catalog
from node.transfer.store import Store

_HEDGE_SECONDS = 1.0
_KIND = "blob"


class Blobs:
    """Gives a blob from the store, and downloads it first if it is not there."""

    def __init__(
        self, run: Signed[Run], store: Store, catalog: Catalog, peers: Peers, client: PeerClient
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
        return await _HedgedBlobRequest(digest, limit, self._peers, self._client).run()


class _HedgedBlobRequest(HedgedRequest[Attempt]):
    """The policy for a blob, which asks some peers once each, one after another."""

    def __init__(self, digest: str, limit: int, peers: Peers, client: PeerClient) -> None:
        super().__init__()
        self._digest = digest
        self._limit = limit
        self._peers = peers
        self._client = client
        anyone = peers.ready()
        wanted = anyone[:2] + peers.towards_owner()[-4:] + anyone[2:12]
        self._unasked = sorted(dict.fromkeys(wanted), key=lambda peer: peer.quality.lags(_KIND))
        self._found: bytes | None = None
        self._cause = "no peer has it"

    async def run(self) -> bytes:
        await self.hedge()
        if self._found is None:
            raise Unavailable(f"cannot get {short(self._digest)}: {self._cause}")
        return self._found

    def is_over(self) -> bool:
        return self._found is not None or not (self._unasked or self.open)

    def choose(self, now: float) -> list[Attempt]:
        if not self._unasked:
            return []
        return [Attempt(self._unasked.pop(0), now, now + _HEDGE_SECONDS)]

    async def ask(self, attempt: Attempt) -> None:
        try:
            data = await self._client.ask(attempt.peer, f"blobs/{self._digest}", self._limit)
        except Unavailable as error:
            self._cause = str(error)
            return
        if data is None:
            return
        if digest_of(data) == self._digest:
            self._found = data
        else:
            wrong = Refused("wrong-shard", f"what it sent is not {short(self._digest)}")
            self._cause = str(self._client.drop(attempt.peer, wrong))

    async def conclude(self) -> None:
        now = loop_time()
        for key, attempt in self.open.items():
            if attempt.due <= now:
                self._peers.ranking.missed(key, _KIND)


def _check_pins(manifest: Manifest, model: Model) -> None:
    hashes = {file.name: file.sha256 for file in manifest.files}
    if (hashes.get("config.json"), hashes.get("tokenizer.json")) != (model.config, model.tokenizer):
        raise Refused("wrong-model", "the manifest's config or tokenizer is not the run's")
