"""From a slot to its task, fetching only the page that holds it."""

import bisect
from collections.abc import Awaitable, Callable, Iterable

from node.bounded import keep_newest
from node.errors import Refused
from node.protocol.envelope import Signed
from node.protocol.fields import decode
from node.protocol.manifest import Manifest
from node.protocol.pool import Invite
from node.protocol.run import Recipe, Source
from node.protocol.tasks import Assignment, Draw, Index, Page, Task

_CACHED_PAGES = 16

#: Gives the bytes of this digest and size.
Fetch = Callable[[str, int], Awaitable[bytes]]
FetchManifest = Callable[[str], Awaitable[Signed[Manifest]]]


class TaskPages:
    """Gives the tasks of a run by their numbers, and keeps the pages that it used last."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._indexes: dict[Source, Index] = {}
        self._pages: dict[str, Page] = {}

    async def index(self, source: Source) -> Index:
        if source not in self._indexes:
            raw = await self._fetch(source.index.digest, source.index.size)
            self._indexes[source] = decode(raw, Index)
        return self._indexes[source]

    async def task(self, source: Source, number: int) -> Task:
        pages = (await self.index(source)).pages
        first, blob = pages[bisect.bisect_right(pages, number, key=lambda page: page[0]) - 1]
        page = self._pages.pop(blob.digest, None)
        page = page or decode(await self._fetch(blob.digest, blob.size), Page)
        self._pages[blob.digest] = page
        keep_newest(self._pages, _CACHED_PAGES)
        if not 0 <= number - first < len(page.tasks):
            raise Refused("malformed", f"the run's pages lack task {number}")
        return page.tasks[number - first]


class Assignments(TaskPages):
    """Gives the work of a member's slots. A recipe that `downweights_tasks` needs `manifests`."""

    def __init__(
        self, run_id: str, recipe: Recipe, fetch: Fetch, manifests: FetchManifest | None = None
    ) -> None:
        super().__init__(fetch)
        self._run_id = run_id
        self._recipe = recipe
        self._manifests = manifests

    async def of(
        self, invite: Invite, step: int, slots: Iterable[int], manifest: str = ""
    ) -> list[Assignment]:
        """An assignment for each slot. `manifest` is that of the step's policy."""
        assignments = []
        downweighted = None
        if self._recipe.downweights_tasks:
            assert self._manifests
            downweighted = (await self._manifests(manifest)).body.downweighted or None
        for slot in slots:
            draw = Draw(self._run_id, invite, step, slot)
            source, number = draw.task(self._recipe, downweighted)
            seeds = draw.seeds(self._recipe.sampling.group_size)
            task = (await self.task(source, number)).asking_for(draw.target(self._recipe.targets))
            assignments.append(Assignment(step, slot, task, source.reward, seeds))
        return assignments

    async def mirror(self, has: Callable[[str], bool]) -> None:
        """Fetch every page that is missing, so that workers need not ask the owner."""
        for source in self._recipe.sources:
            for _, blob in (await self.index(source)).pages:
                if not has(blob.digest):
                    await self._fetch(blob.digest, blob.size)
