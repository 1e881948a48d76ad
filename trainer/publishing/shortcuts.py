"""Cumulative deltas from policy 0, for late joiners that have the base model."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import asdict

from node.errors import NoRoom, Refused, Unavailable
from node.protocol.envelope import RunKey, Signed
from node.protocol.manifest import Manifest, Shortcut
from node.protocol.run import MAX_SHORTCUTS, Cumulative, Origin, Policy
from node.swarm import Swarm
from node.transfer.base.finding import in_cache
from node.transfer.checkpoints import Checkpoints
from trainer.publishing.manifests import describe
from trainer.publishing.publisher import Publisher

# To make one reads two checkpoints. That is done when the deltas since the last one have reached
# this share of a checkpoint and this share of the last one, and before peers can have dropped them.
_OF_A_CHECKPOINT, _OF_THE_LAST, _MOST_STEPS = 0.03, 0.5, 12

log = logging.getLogger(__name__)


def revision_of(model: str) -> str:
    """Its commit on Hugging Face. Empty for a folder."""
    folder = None if Path(model).expanduser().is_dir() else in_cache(model)
    return folder.name if folder and re.fullmatch("[0-9a-f]{40}", folder.name) else ""


class Shortcuts:
    """It keeps the head's `origin` current. Without `makes_them`, that has only the `revision`."""

    def __init__(
        self,
        key: RunKey,
        swarm: Swarm,
        publisher: Publisher,
        checkpoints: Checkpoints,
        revision: str = "",
        makes_them: bool = True,
    ) -> None:
        self._key = key
        self._heads, self._store, self._catalog = swarm.heads, swarm.store, swarm.catalog
        self._publisher = publisher
        self._checkpoints = checkpoints
        self._revision = revision
        self._makes_them = makes_them
        self._list()

    async def run(self, announce: Callable[[], None]) -> None:
        heads = self._heads
        await heads.first()
        while True:
            newest = heads.current.newest
            self._list()
            announce()
            if (first := self._first()) and self._is_due(first):
                try:
                    await self._make(first, self._publisher.versions[-1])
                except (NoRoom, Unavailable, Refused) as error:
                    log.info("no cumulative delta for step %d: %s", newest.step, error)
                self._list()
                announce()
            await heads.changes.until(lambda: heads.current.newest != newest)  # noqa: B023

    def _first(self) -> Signed[Manifest] | None:
        """Policy 0, for as long as the store has had room for it."""
        held = (self._catalog.manifests[digest] for digest in self._store.models())
        return next((each for each in held if self._makes_them and not each.body.step), None)

    def _ancestry(self) -> list[Signed[Manifest]]:
        """From the newest version back, as far as peers keep the deltas."""
        versions = list(self._publisher.versions[-1:])
        while versions and (parent := self._catalog.manifests.get(versions[-1].body.parent or "")):
            versions.append(parent)
        return versions

    def _usable(self, first: Signed[Manifest]) -> list[Cumulative]:
        """The oldest first. After a crash, some may lead to versions that were given up."""
        made = {
            (each.body.epoch, each.body.step): each
            for each in self._catalog.shortcuts.values()
            if each.body.parent == first.digest
        }
        return [
            Cumulative(Policy(version.body.step, version.digest), own.digest, own.body.delta_size)
            for version in reversed(self._ancestry())
            if (own := made.get((version.body.epoch, version.body.step)))
        ]

    def _list(self) -> None:
        origin = Origin(self._revision)
        if first := self._first():
            usable, needed = self._usable(first), self._ancestry()[: self._publisher.keep]
            old = [each for each in usable if each.to.step <= needed[-1].body.step]
            newer = usable[len(old) :][1 - MAX_SHORTCUTS :]
            anchor = old[-1].to if old else None
            origin = Origin(self._revision, first.digest, (*old[-1:], *newer), anchor)
        self._publisher.origin = UNSET if origin == Origin() else origin

    def _is_due(self, first: Signed[Manifest]) -> bool:
        last = next(reversed(self._usable(first)), None)
        since = [
            each.body for each in self._ancestry() if each.body.step > (last.to.step if last else 0)
        ]
        enough = max(_OF_A_CHECKPOINT * first.body.size, _OF_THE_LAST * last.size if last else 0)
        is_large = len(since) > 1 and sum(each.delta_size for each in since) >= enough
        return is_large or len(since) >= _MOST_STEPS

    async def _make(self, first: Signed[Manifest], version: Signed[Manifest]) -> None:
        # Both stay in use meanwhile, which must not leave the next policy without room.
        self._store.check_room(2 * version.body.size)
        async with (
            self._checkpoints.use(first.digest),
            self._checkpoints.use(version.digest) as folder,
        ):
            body = await describe(self._store, folder, version.body.epoch, version.body.step, first)
        shortcut: Signed[Manifest] = self._key.sign(Shortcut(**asdict(body)))
        self._store.put(shortcut.raw)
        self._catalog.add(shortcut)
