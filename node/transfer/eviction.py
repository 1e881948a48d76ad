"""Which versions a node keeps on its disk, and which give way when it needs room.

It keeps the head's snapshot whole, the deltas around it, a few recently used versions, and the one
that it will use next. Any other recent version is rebuilt from those.
"""

import asyncio
from collections.abc import Collection

from node.errors import NoRoom
from node.net.heads import Heads
from node.protocol.run import Policy
from node.transfer.catalog import Catalog
from node.transfer.store import Store


class EvictionPolicy:
    """Decides what leaves the store, and drops it. Its caller holds a lock around each wait.

    It keeps `spare` recently used versions whole.
    """

    def __init__(
        self, heads: Heads, store: Store, catalog: Catalog, spare: int, is_owner: bool
    ) -> None:
        #: The version that is being built ahead of its use.
        self.ahead: set[str] = set()
        #: Stands for the head's snapshot, until that has passed it.
        self.anchor: Policy | None = None
        self._heads = heads
        self._store = store
        self._catalog = catalog
        self._spare = spare
        self._is_owner = is_owner
        self._recent = dict.fromkeys(store.models())

    @property
    def oldest(self) -> Policy:
        """The version from which this node holds every delta."""
        snapshot = self._heads.current.snapshot
        return self.anchor if self.anchor and self.anchor.step > snapshot.step else snapshot

    @property
    def own_first(self) -> set[str]:
        """The owner keeps policy 0 for cumulative deltas, for as long as it has room."""
        if not (self._is_owner and self._heads.signed):
            return set()
        base_model = self._heads.current.base_model
        return {base_model.manifest} if base_model and base_model.manifest else set()

    def touch(self, digest: str) -> None:
        self._recent.pop(digest, None)
        self._recent[digest] = None

    def fits(self, size: int, without: Collection[str] = ()) -> bool:
        try:
            self._store.check_room(size, without)
        except NoRoom:
            return False
        return True

    async def prune(self, keep_snapshot: bool) -> None:
        snapshot = self._heads.current.snapshot
        if keep_snapshot and self.oldest.manifest not in self._store.models():
            return  # What is here may be the cheapest way to it.
        self._recent = dict.fromkeys(list(self._recent)[-self._spare :] if self._spare else ())
        kept = {*self._recent, *self.ahead, *self._catalog.in_use, *self.own_first}
        if keep_snapshot:
            kept |= {*self._needed(), *self._catalog.held_copies(snapshot, self._store.models())}
        await self._drop(self._store.lacking().keys() - kept)

    async def make_room(self, size: int, protected: Collection[str]) -> None:
        """Spare copies go first, least recently used first; peers' holds give way too."""
        if self.fits(size):
            return
        kept = {*protected, *self._catalog.in_use, *self._needed()}
        ranks = {digest: rank for rank, digest in enumerate(self._recent)}
        spare = sorted(self._store.lacking().keys() - kept, key=lambda each: ranks.get(each, -1))
        if not self.fits(size, spare):
            await self._drop([], grace=False)
            # No copy goes in vain: another way may need less room, and start from it.
            self._store.check_room(size, without=spare)
        for digest in spare:
            if not self.fits(size) and digest not in self._catalog.in_use:
                await self._drop([digest])
        self._store.check_room(size)

    def _needed(self) -> set[str]:
        """The oldest, and at the owner the newest, from which the next delta is made."""
        if self._heads.signed is None:
            return set()
        newest = self._heads.current.newest if self._is_owner else self.oldest
        return {self.oldest.manifest, newest.manifest}

    async def _drop(self, copies: Collection[str], grace: bool = True) -> None:
        folders = self._store.retire(copies)
        blobs: set[str] = set()
        if self._heads.signed:
            head = self._heads.current
            offered = head.base_model.cumulative_deltas if head.base_model else ()
            listed = [each.cumulative_delta for each in offered]
            blobs = self._catalog.expire(head.snapshot, self._store.lacking(), grace, listed)
        await asyncio.to_thread(self._store.delete, folders, blobs)
