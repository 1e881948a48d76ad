"""From the learner's weights to a published policy, and where the chain goes on after a resume."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from node.errors import DiskFull, GaveUp
from node.protocol.run import Policy
from node.runtime.child import Child, ChildFailed
from node.runtime.disk import wait_for_room
from node.transfer.catalog import Catalog
from node.transfer.checkpoints import Checkpoints
from trainer.pool.curriculum import Curriculum
from trainer.publishing.publisher import Publisher
from trainer.state.database import Database

if TYPE_CHECKING:
    from trainer.run.launch import ModelProcess

# The snapshot stays at or before the commit, so that going back costs the nodes no new download,
# unless that would keep more versions than this.
_MAX_HELD_VERSIONS = 32
_POLL_SECONDS = 0.01


class Policies:
    """Publishes each policy that the learner writes into a folder under `scratch`.

    A policy takes `size` more bytes of the disk.
    """

    def __init__(
        self,
        learner: "Child[ModelProcess]",
        publisher: Publisher,
        checkpoints: Checkpoints,
        catalog: Catalog,
        database: Database,
        curriculum: Curriculum,
        size: int,
        scratch: Path,
    ) -> None:
        self._learner = learner
        self._publisher = publisher
        self._checkpoints = checkpoints
        self._catalog = catalog
        self._database = database
        self._curriculum = curriculum
        self._size = size
        self._scratch = scratch

    async def first(self, write: Callable[[Path], None], is_fixed: bool = False) -> Policy:
        """The policy of the commit. Going back behind a signed manifest starts a new epoch.

        If the store lacks it, `write` makes it. In a run that only generates, the policy `is_fixed`
        at that of step 0.
        """
        progress, known = self._database.progress, self._catalog.manifests
        progress = replace(progress, saved=0) if is_fixed else progress
        kept = [d for d in progress.versions if d in known and known[d].body.step <= progress.saved]
        newest = known[kept[-1]].body.step if self._publisher.resume(kept) else -1
        self._publisher.epoch = progress.epoch + 1 if progress.signed > newest else progress.epoch
        versions = [each.digest for each in self._publisher.versions]
        self._database.advance(epoch=self._publisher.epoch, signed=newest, versions=versions)
        for each in self._publisher.versions:
            self._curriculum.resume(each.digest, each.body.downweighted or None)
        if newest == progress.saved:
            return Policy(newest, versions[-1])
        await asyncio.to_thread(write, await self.folder_for(progress.saved))
        return (await self.publish(progress.saved))[0]

    def available(self) -> list[Policy]:
        return [Policy(each.body.step, each.digest) for each in self._publisher.versions]

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {"epoch": self._database.progress.epoch}
        if self._curriculum.is_used:
            metrics["resting_tasks"] = self._curriculum.share
        return metrics

    async def folder_for(self, step: int) -> Path:
        """Where the learner is to write, with room made for it."""
        await wait_for_room(partial(self._checkpoints.make_room, self._size), self._scratch)
        return self._folder(step)

    async def publish(self, step: int) -> tuple[Policy, int]:
        """Sign a policy once the learner has written it. Also returns the size of its delta."""
        folder = await wait_for_room(partial(self._until_written, step), self._scratch)
        self._database.advance(signed=step)
        keep = min(step - self._database.progress.saved + 1, _MAX_HELD_VERSIONS)
        downweighted = self._curriculum.now()
        add = partial(self._publisher.add, folder, step, keep, downweighted)
        manifest = await wait_for_room(add, self._scratch)
        self._curriculum.published(manifest.digest, downweighted)
        self._database.advance(versions=[each.digest for each in self._publisher.versions])
        return Policy(step, manifest.digest), manifest.body.delta_size

    async def _until_written(self, step: int) -> Path:
        """The learner is busy with the next step, so it can only tell through the folder."""
        folder = self._folder(step)
        with self._learner.watched():
            while not folder.exists():
                failure = folder.with_suffix(".failed")
                if failure.exists():
                    raise GaveUp(f"cannot write policy {step}: {failure.read_text()}")
                if self._learner.lacks_room:
                    raise DiskFull(f"the disk of {self._scratch} is too full for policy {step}")
                if not self._learner.is_running:
                    raise ChildFailed("the learner's process has ended")
                await asyncio.sleep(_POLL_SECONDS)
        return folder

    def _folder(self, step: int) -> Path:
        return self._scratch / f"step-{step}"
