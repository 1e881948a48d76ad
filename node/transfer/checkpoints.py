"""Turns a manifest's digest into a checked folder, by the cheapest way, and bounds the disk.

A node keeps the head's base whole, the deltas around it, and a few recently used policies.
Any other recent policy is rebuilt from those.
"""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from node.errors import Refused, Unavailable
from node.protocol.envelope import Signed, verify
from node.protocol.fields import Blob
from node.protocol.manifest import Manifest, Shard
from node.transfer.rebuild import rebuild
from node.transfer.swarm import Swarm

# Deltas from before the base are kept for nodes that are still at an older one.
_GRACE_STEPS = 16
_PARALLEL_DOWNLOADS = 4

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, swarm: Swarm, spare: int) -> None:
        self._swarm = swarm
        self._store = swarm.store
        self._spare = spare
        self._manifests = {each.digest: each for each in self._store.manifests()}
        self._holds: Counter[str] = Counter()
        self._recent = dict.fromkeys(self._store.models())
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def use(self, digest: str) -> AsyncIterator[Path]:
        """The checkpoint as a Hugging Face folder, which stays until the block ends."""
        self._holds[digest] += 1
        try:
            await self._assemble(digest)
            self._touch(digest)
            yield self._store.folder(digest)
        finally:
            self._holds -= Counter([digest])

    async def adopt(self, manifest: Signed[Manifest], folder: Path) -> None:
        """Take in a checkpoint that was made on this machine."""
        async with self._lock:
            await asyncio.to_thread(self._store.adopt, manifest, folder)
            self._manifests[manifest.digest] = manifest
            self._touch(manifest.digest)

    async def keep_up(self) -> None:
        """Hold what a newcomer needs, so as to serve it on: the base, and every delta since."""
        swarm, reached = self._swarm, None
        while True:
            await swarm.head_after(-1)
            head = swarm.head
            if reached == (head.base, head.newest):
                await swarm.head_after(head.sequence)
                continue
            try:
                await self._assemble(head.base.manifest)
                chain = await self._chain(head.newest.manifest, head.base.step, ())
                await self._fetch_deltas(chain[1:])
                reached = (head.base, head.newest)
            except (Unavailable, Refused) as error:
                log.debug("cannot keep up: %s", error)
                await swarm.head_after(head.sequence, 2.0)
            await self._prune()

    async def _assemble(self, digest: str) -> None:
        if digest in self._store.models():
            return
        async with self._lock:
            models = self._store.models()
            target = await self._manifest(digest)
            base = self._swarm.head.base.step
            near = [
                model.step
                for model in models.values()
                if model.epoch == target.body.epoch
                and base - _GRACE_STEPS <= model.step <= target.body.step
            ]
            chain = await self._chain(digest, max(near, default=base), models)
            if chain[0].digest not in models:
                await self._download(chain[0])
            if len(chain) > 1:
                await self._fetch_deltas(chain[1:])
                await asyncio.to_thread(rebuild, self._store, chain)

    async def _chain(self, digest: str, step: int, stops: Iterable[str]) -> list[Signed[Manifest]]:
        """A manifest after its ancestors, back to this step or to one of `stops`."""
        chain = [await self._manifest(digest)]
        while (oldest := chain[-1]).digest not in stops and oldest.body.step > step:
            if oldest.body.parent is None:
                break
            chain.append(await self._manifest(oldest.body.parent))
        return chain[::-1]

    async def _manifest(self, digest: str) -> Signed[Manifest]:
        if digest not in self._manifests:
            swarm = self._swarm
            raw = await swarm.blob(digest, Manifest.LIMIT)
            manifest = verify(raw, Manifest, swarm.id, swarm.owner)
            model = swarm.run.body.recipe.model
            hashes = {file.name: file.sha256 for file in manifest.body.files}
            pinned = {"config.json": model.config, "tokenizer.json": model.tokenizer}
            if not pinned.items() <= hashes.items():
                raise Refused("wrong-model", "the manifest's config or tokenizer is not the run's")
            self._manifests[digest] = manifest
        return self._manifests[digest]

    async def _download(self, manifest: Signed[Manifest]) -> None:
        async def fetch(shard: Shard) -> None:
            data = await asyncio.to_thread(self._store.get, shard.digest)
            data = data or await self._swarm.download(shard.digest, shard.size)
            await asyncio.to_thread(self._store.write, manifest.digest, shard.digest, data)

        await _for_each(await asyncio.to_thread(self._store.begin, manifest), fetch)
        await asyncio.to_thread(self._store.finish, manifest.digest)

    async def _fetch_deltas(self, manifests: list[Signed[Manifest]]) -> None:
        blobs = [blob for manifest in manifests for blob in manifest.body.delta]
        missing = [blob for blob in blobs if not self._store.has(blob.digest)]
        await _for_each(missing, lambda blob: self._swarm.blob(blob.digest, blob.size))

    def _touch(self, digest: str) -> None:
        self._recent.pop(digest, None)
        self._recent[digest] = None

    async def _prune(self) -> None:
        async with self._lock:
            head = self._swarm.head
            self._recent = dict.fromkeys(list(self._recent)[-self._spare :])
            kept = {head.base.manifest, *self._recent, *self._holds}
            if head.base.manifest not in self._store.models():
                return  # What is here may be the cheapest way to it.
            old = {
                digest: manifest.body
                for digest, manifest in self._manifests.items()
                if manifest.body.step < head.base.step - _GRACE_STEPS and digest not in kept
            }
            self._manifests = {d: each for d, each in self._manifests.items() if d not in old}
            blobs = {blob.digest for manifest in old.values() for blob in manifest.delta}
            blobs -= {blob.digest for each in self._manifests.values() for blob in each.body.delta}
            doomed = self._store.retire(self._store.copies() - kept)
            await asyncio.to_thread(self._store.delete, doomed, blobs | set(old))


B = TypeVar("B", bound=Blob)


async def _for_each(blobs: list[B], fetch: Callable[[B], Awaitable[object]]) -> None:
    """A few at a time, in an order of this node's own so that peers soon have some to swap."""
    waiting = random.sample(blobs, len(blobs))
    failures: list[Unavailable] = []

    async def work() -> None:
        while waiting and not failures:
            try:
                await fetch(waiting.pop())
            except Unavailable as error:
                failures.append(error)

    async with asyncio.TaskGroup() as group:
        for _ in range(_PARALLEL_DOWNLOADS):
            group.create_task(work())
    if failures:
        raise failures[0]
