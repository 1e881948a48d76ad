"""Turns a manifest's digest into a checked folder, by the cheapest way."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from node.errors import DiskFull, NoRoom, Refused, Unavailable
from node.net.heads import Heads
from node.protocol.envelope import Signed
from node.protocol.fields import Blob
from node.protocol.manifest import CumulativeDelta, Manifest, Part
from node.protocol.run import Policy
from node.runtime.child import Child, ChildFailed
from node.runtime.disk import wait_for_room, writing_to
from node.runtime.progress import Report
from node.transfer.base_model import BaseModel
from node.transfer.blobs import Blobs
from node.transfer.catalog import Catalog
from node.transfer.codecs.shard import Patcher
from node.transfer.download import NewDownload
from node.transfer.eviction import EvictionPolicy
from node.transfer.plan import DownloadPlan, plans_for
from node.transfer.rebuild import rebuild
from node.transfer.store import Store

_PRUNE_SECONDS = 30.0


log = logging.getLogger(__name__)


class Checkpoints:
    """A run's checkpoints on this node: it gets them, lends them out and drops them.

    It keeps `spare` recently used versions whole. The owner's also keeps the newest.
    """

    def __init__(
        self,
        heads: Heads,
        store: Store,
        catalog: Catalog,
        blobs: Blobs,
        new_download: NewDownload,
        spare: int,
        is_owner: bool,
        report: Report,
        base_model: BaseModel | None = None,
    ) -> None:
        self._heads = heads
        self._store = store
        self._catalog = catalog
        self._blobs = blobs
        self._new_download = new_download
        self._eviction = EvictionPolicy(heads, store, catalog, spare, is_owner)
        self._report = report
        self._base_model = base_model
        #: Whether to rebuild in a child, which ends when idle: slower, but 100 MB smaller at rest.
        self.is_frugal = False
        self._patching: Child[Patcher] | None = None
        # Held while copies are made or dropped.
        self._copying = asyncio.Lock()
        # Held while deltas are fetched.
        self._fetching = asyncio.Lock()

    def whole(self) -> list[str]:
        """The manifests of the checkpoints that can be used at once."""
        return self._store.models()

    def newest_held(self) -> int | None:
        """The newest step that is here, whole or as a delta."""
        whole = self._store.models()
        steps = [
            each.body.step
            for digest, each in self._catalog.manifests.items()
            if digest in whole or (whole and not self._missing(each.body.delta))
        ]
        return max(steps, default=None)

    @asynccontextmanager
    async def use(self, digest: str) -> AsyncIterator[Path]:
        """The checkpoint as a Hugging Face folder, which stays until the block ends."""
        self._catalog.in_use[digest] += 1
        try:
            await wait_for_room(partial(self._assemble, digest), self._store.root)
            self._eviction.touch(digest)
            yield self._store.folder(digest)
        finally:
            self._catalog.in_use -= Counter([digest])

    async def build_ahead(self, digest: str) -> None:
        """Have this version ready for `use`, if that is possible. It is the first to give way."""
        self._eviction.ahead = {digest}
        self._catalog.in_use[digest] += 1
        try:
            with writing_to(self._store.root):
                await self._assemble(digest)
        except (Unavailable, Refused, NoRoom) as error:
            log.info("cannot build the next policy ahead of its use: %s", error)
        finally:
            self._catalog.in_use -= Counter([digest])

    async def adopt(self, manifest: Signed[Manifest], folder: Path) -> None:
        """Take in a checkpoint that was made on this machine."""
        async with self._copying:
            await asyncio.to_thread(self._store.adopt, manifest, folder)
            self._catalog.manifests[manifest.digest] = manifest
            self._eviction.touch(manifest.digest)

    async def make_room(self, size: int) -> None:
        """For bytes that are about to be written. Raises `NoRoom` if nothing can give way."""
        if not self._eviction.fits(size):
            async with self._copying:
                await self._eviction.make_room(size, ())

    async def lineage(self, digest: str, step: int) -> list[Signed[Manifest]]:
        """A manifest after its ancestors, back to this step or as far as peers still have them."""
        chain = [await self._blobs.manifest(digest)]
        while chain[-1].body.step > step and (parent := chain[-1].body.parent):
            try:
                chain.append(await self._blobs.manifest(parent))
            except Unavailable:
                if chain[-1].body.step > self._heads.current.snapshot.step:
                    raise
                break
        return chain[::-1]

    async def keep_up(self) -> None:
        """Hold what a newcomer needs, so as to serve it on: the snapshot and every delta since."""
        await self._heads.first()
        self._eviction.anchor = self._eviction.anchor or await self._first_anchor()
        while True:
            head = self._heads.current
            pause = _PRUNE_SECONDS
            try:
                await wait_for_room(self._catch_up, self._store.root)
            except (Unavailable, Refused) as error:
                log.info("cannot keep up with step %d yet: %s", head.newest.step, error)
                pause = 2.0
            if not await self._newest_changes(head.newest, pause):
                self.rest()

    async def _catch_up(self) -> None:
        newest = self._heads.current.newest
        oldest = self._eviction.oldest
        await self._assemble(oldest.manifest)
        await self.prune()
        await self._fetch_deltas((await self.lineage(newest.manifest, oldest.step))[1:])

    async def _first_anchor(self) -> Policy:
        """A newcomer that has the base model need not go back as far as the head's snapshot."""
        head = self._heads.current
        steps = [self._catalog.manifests[each].body.step for each in self._store.models()]
        is_new = all(step > head.snapshot.step for step in steps)
        if is_new and self._base_model and head.base_model and await self._base_model.find(head):
            return head.base_model.anchor or head.snapshot
        return head.snapshot

    async def _newest_changes(self, newest: Policy, seconds: float) -> bool:
        heads = self._heads
        return await heads.changes.until(lambda: heads.current.newest != newest, seconds)

    def rest(self) -> None:
        if self._patching and not self._copying.locked():
            self._patching.close()
            self._patching = None

    async def prune(self, keep_snapshot: bool = True) -> None:
        async with self._copying:
            await self._eviction.prune(keep_snapshot)

    async def _assemble(self, digest: str) -> None:
        if digest in self._store.models():
            return None
        async with self._copying:
            plans = await self._plans(digest)
            is_at_hand = plans and plans[0].chain[0].digest in self._store.models()
            if not is_at_hand and self._base_model and await self._seed(self._base_model):
                plans = await self._plans(digest)
            errors: list[Exception] = []
            for plan in plans:
                try:
                    return await self._follow(plan)
                except (Unavailable, NoRoom) as error:
                    errors.append(error)
        if errors and all(isinstance(error, NoRoom) for error in errors):
            if full := next((error for error in errors if isinstance(error, DiskFull)), None):
                raise full
            if self._catalog.in_use.keys() - {digest}:  # Room may yet be freed by these.
                raise Unavailable(str(errors[0]))
            raise errors[0]
        cause = next((error for error in errors if isinstance(error, Unavailable)), None)
        step = (await self._blobs.manifest(digest)).body.step
        raise cause or Unavailable(f"step {step} is older than peers keep")

    async def _plans(self, digest: str) -> list[DownloadPlan]:
        head = self._heads.current
        lacking = self._store.lacking()
        known = self._catalog.manifests
        has_snapshot = head.snapshot.manifest in self._store.models()
        too_old = self._eviction.own_first if has_snapshot else set()
        steps = [known[each].body.step for each in lacking.keys() - too_old]
        lineage = await self.lineage(digest, min([head.snapshot.step, *steps]))
        first = known.get(head.base_model.manifest or "") if head.base_model else None
        return plans_for(lineage, head, lacking, self._store.has, first)

    async def _seed(self, base_model: BaseModel) -> bool:
        """Whether the user's copy has given anything to policy 0, or the snapshot in its place."""
        head = self._heads.current
        digest = (head.base_model and head.base_model.manifest) or head.snapshot.manifest
        if not await base_model.is_worth_reading(head, digest, digest in self._store.lacking()):
            return False
        try:
            manifest = await self._blobs.manifest(digest)
            needed = self._store.lacking().get(digest, manifest.body.size)
            await self._eviction.make_room(needed, {digest})
            return await base_model.fill(manifest, self._fetch_headers)
        except (Unavailable, NoRoom) as error:
            log.info("cannot start from the base model: %s", error)
            return False

    async def _fetch_headers(self, manifest: Signed[Manifest], shards: Sequence[Blob]) -> None:
        await self._new_download(manifest, "shards", shards).run(lambda *_: None)

    async def _follow(self, plan: DownloadPlan) -> None:
        chain = list(plan.chain)
        root, target = chain[0], chain[-1]
        if plan.cumulative_delta:
            chain[1] = await self._blobs.manifest(plan.cumulative_delta, CumulativeDelta)
        lent = self._store.lenders(root.body)
        lacking = self._store.lacking()
        needed = lacking.get(root.digest, root.body.size - sum(file.size for file in lent))
        if target is not root:
            shared = {(file.name, file.sha256) for file in root.body.files if file.is_weights}
            own = sum(f.size for f in target.body.files if (f.name, f.sha256) not in shared)
            needed += min(own, lacking.get(target.digest, own))
        blobs = [blob for each in chain[1:] for blob in each.body.delta]
        protected = {root.digest, target.digest, *lent.values()}
        needed += sum(blob.size for blob in self._missing(blobs))
        await self._eviction.make_room(needed, protected)

        if root.digest not in self._store.models():
            await asyncio.to_thread(self._store.begin, root)
            missing = await asyncio.to_thread(self._store.fill_from_others, root.digest)
            self._store.arrivals.notify()
            await self._download(root, "shards", missing)
            await asyncio.to_thread(self._store.finish, root.digest)
        if target is not root:
            await self._fetch_deltas(chain[1:], copying=True)
            try:
                report = partial(self._report, f"rebuilding step {target.body.step}")
                await rebuild(self._store, chain, target, report, self._patcher())
            except (Refused, ChildFailed) as refusal:
                # The deltas were checked on arrival. Perhaps the disk has damaged their source.
                await asyncio.to_thread(self._store.audit, root.digest)
                raise Unavailable(f"cannot rebuild step {target.body.step}: {refusal}") from refusal
            self._store.arrivals.notify()

    async def _fetch_deltas(
        self, versions: Sequence[Signed[Manifest]], copying: bool = False
    ) -> None:
        for manifest in versions:
            if missing := self._missing(manifest.body.delta):
                if not copying:
                    await self.make_room(sum(blob.size for blob in missing))
                async with self._fetching:
                    await self._download(manifest, "delta", self._missing(manifest.body.delta))

    async def _download(
        self, manifest: Signed[Manifest], part: Part, missing: Sequence[Blob]
    ) -> None:
        if missing:
            what = "step" if part == "shards" else "the delta to step"
            report = partial(self._report, f"fetching {what} {manifest.body.step}")
            await self._new_download(manifest, part, missing).run(report)

    def _patcher(self) -> Patcher:
        if self.is_frugal and not self._patching:
            self._patching = Child(Patcher)
        return self._patching.remote if self._patching else Patcher()

    def _missing(self, blobs: Sequence[Blob]) -> list[Blob]:
        return [blob for blob in dict.fromkeys(blobs) if not self._store.has(blob.digest)]
