"""From a slot to its task, fetching only the page that holds it."""

import bisect

from node.errors import Refused
from node.protocol.fields import decode
from node.protocol.pool import Invite
from node.protocol.run import Source
from node.protocol.tasks import Assignment, Draw, Index, Page, Task
from node.transfer.swarm import Swarm

_CACHED_PAGES = 16


class Assignments:
    def __init__(self, swarm: Swarm) -> None:
        self._swarm = swarm
        self._indexes: dict[Source, Index] = {}
        self._pages: dict[str, Page] = {}

    async def of(self, invite: Invite, step: int, slots: range) -> list[Assignment]:
        recipe = self._swarm.recipe
        assignments = []
        for slot in slots:
            draw = Draw(self._swarm.id, invite, step, slot)
            source, number = draw.task(recipe.sources)
            seeds = draw.seeds(recipe.sampling.group_size)
            assignments.append(
                Assignment(slot, await self._task(source, number), source.reward, seeds)
            )
        return assignments

    async def mirror(self) -> None:
        """Fetch every page, so that workers need not ask the owner."""
        for source in self._swarm.recipe.sources:
            for _, blob in (await self._index(source)).pages:
                if not self._swarm.store.has(blob.digest):
                    await self._swarm.blob(blob.digest, blob.size)

    async def _index(self, source: Source) -> Index:
        if source not in self._indexes:
            raw = await self._swarm.blob(source.index.digest, source.index.size)
            self._indexes[source] = decode(raw, Index)
        return self._indexes[source]

    async def _task(self, source: Source, number: int) -> Task:
        pages = (await self._index(source)).pages
        first, blob = pages[bisect.bisect_right(pages, number, key=lambda page: page[0]) - 1]
        page = self._pages.pop(blob.digest, None)
        page = page or decode(await self._swarm.blob(blob.digest, blob.size), Page)
        self._pages[blob.digest] = page
        if len(self._pages) > _CACHED_PAGES:
            del self._pages[next(iter(self._pages))]
        if not 0 <= number - first < len(page.tasks):
            raise Refused("malformed", f"the run's pages lack task {number}")
        return page.tasks[number - first]
