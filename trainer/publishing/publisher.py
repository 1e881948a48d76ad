"""The owner's chain of checkpoints, and the heads that tell of it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from node.net.heads import Heads
from node.protocol.envelope import RunKey, Signed
from node.protocol.manifest import DownweightedTasks, Manifest
from node.protocol.run import Head, Policy
from node.runtime.home import Home
from node.swarm import Swarm
from node.transfer.catalog import Catalog, next_snapshot
from node.transfer.checkpoints import Checkpoints
from node.transfer.store import Store
from trainer.publishing.base_model import BaseModelHistory, BaseOffer
from trainer.publishing.manifests import describe

#: At least this many of the last versions stay available.
KEPT_VERSIONS = 5


class Publisher:
    """Signs manifests, and the heads that name them. `versions` runs from the snapshot on."""

    def __init__(
        self,
        key: RunKey,
        next_sequence: Callable[[], int],
        heads: Heads,
        store: Store,
        catalog: Catalog,
        checkpoints: Checkpoints,
        base_history: BaseModelHistory,
        keep: int = KEPT_VERSIONS,
        is_public: bool = False,
    ) -> None:
        self.epoch = 0
        self.versions: Sequence[Signed[Manifest]] = []
        self.base_history = base_history
        self._key = key
        self._next_sequence = next_sequence
        self._heads = heads
        self._store = store
        self._catalog = catalog
        self._checkpoints = checkpoints
        self._keep = max(keep, KEPT_VERSIONS)
        self._is_public = is_public

    def resume(self, digests: Sequence[str]) -> bool:
        """Carry on from these versions, if the store can still make each of them."""
        known, store = self._catalog.manifests, self._store
        digest: str | None = digests[-1] if digests else None
        at_snapshot = False
        while digest in known:
            at_snapshot |= digest == digests[0]
            if at_snapshot and digest in store.models():
                self.versions = [known[each] for each in digests]
                self.announce()
                return True
            if not all(store.has(blob.digest) for blob in known[digest].body.delta):
                break
            digest = known[digest].body.parent
        return False

    async def add(
        self, folder: Path, step: int, keep: int = 0, downweighted: DownweightedTasks | None = None
    ) -> Signed[Manifest]:
        """Sign this folder as the newest version, and move it into the store.

        `keep` asks for more versions than usual to stay available.
        """
        parent = self.versions[-1] if self.versions else None
        async with self._checkpoints.use(parent.digest) if parent else nullcontext():
            body = await describe(self._store, folder, self.epoch, step, parent)
        manifest = self._key.sign(replace(body, downweighted=downweighted or UNSET))
        await self._checkpoints.adopt(manifest, folder)
        versions = [*self.versions, manifest]
        snapshot = next_snapshot([each.body for each in versions], max(keep, self._keep))
        self.versions = versions[snapshot:]
        return manifest

    def announce(self, **fields: Any) -> None:
        """Sign a head with these fields, unless it would say nothing new."""
        oldest, newest = self.versions[0], self.versions[-1]
        head = Head(
            sequence=0,
            state="running",
            newest=Policy(newest.body.step, newest.digest),
            snapshot=Policy(oldest.body.step, oldest.digest),
            base_model=self.base_history.describe(newest, self._keep),
            public=self._is_public,
        )
        sign_if_new(replace(head, **fields), self._heads, self._key, self._next_sequence)


def sign_if_new(head: Head, heads: Heads, key: RunKey, next_sequence: Callable[[], int]) -> None:
    """Number a head, sign it and make it the run's, unless the present one says the same."""
    if heads.signed is None or replace(head, sequence=heads.sequence) != heads.current:
        numbered = replace(head, sequence=max(next_sequence(), heads.least_next))
        heads.offer(key.sign(numbered).raw)


def build_publisher(
    home: Home,
    swarm: Swarm,
    checkpoints: Checkpoints,
    keep: int = KEPT_VERSIONS,
    offer: BaseOffer | None = None,
    is_public: bool = False,
) -> Publisher:
    base_history = BaseModelHistory(offer or BaseOffer(), swarm.store, swarm.catalog)
    return Publisher(
        RunKey(home.key, swarm.run.digest),
        home.next_sequence,
        swarm.heads,
        swarm.store,
        swarm.catalog,
        checkpoints,
        base_history,
        keep,
        is_public,
    )
