"""Fills a draft from the user's copy of the base model, as far as that has the published hashes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from pathlib import Path

from node.errors import NoRoom, UserError
from node.protocol.envelope import Signed
from node.protocol.fields import digest_of
from node.protocol.manifest import Manifest, Shard
from node.protocol.run import Head, Recipe
from node.runtime.concurrency import in_daemon_thread, map_in_threads
from node.runtime.progress import Report
from node.transfer.layout import Tensor, tensors_in
from node.transfer.local_model import BaseModelOptions, download, in_cache
from node.transfer.local_tensors import LocalTensors
from node.transfer.store import Store

# A model may be stored in fp32, and with parts that a run leaves out.
_MOST_BYTES_A_PARAMETER = 6
# A header of 8 MiB has room for 60,000 tensors.
_HEADER_SHARDS = 4

Fetch = Callable[[Signed[Manifest], Sequence[Shard]], Awaitable[None]]

log = logging.getLogger(__name__)


class BaseModel:
    """The user's own copy of the run's base model, which may spare most of a first download."""

    def __init__(
        self, options: BaseModelOptions, recipe: Recipe | None, store: Store, report: Report
    ) -> None:
        self._options = options
        self._recipe = recipe
        self._store = store
        self._report = report
        self._folder: Path | None = None
        self._finding: asyncio.Future[Path | None] | None = None
        self._read_for: set[str] = set()
        self._is_useless = False

    async def find(self, head: Head) -> Path | None:
        """It is sought once, and a download goes on when its caller gives up."""
        if self._finding is None:
            revision = head.base_model.revision if head.base_model else ""
            self._finding = in_daemon_thread(lambda: self._seek(revision))
        self._folder = await asyncio.shield(self._finding)
        return self._folder

    async def is_worth_reading(self, head: Head, manifest: str, has_draft: bool) -> bool:
        is_done = self._is_useless or (has_draft and manifest in self._read_for)
        return not is_done and await self.find(head) is not None

    async def fill(self, manifest: Signed[Manifest], fetch: Fetch) -> bool:
        """Whether any of it could be used. `fetch` brings the shards that hold the headers."""
        store, body = self._store, manifest.body
        missing = {shard.digest for shard in await asyncio.to_thread(store.begin, manifest)}
        headers = [
            shard
            for file in body.files
            if file.is_weights
            for shard in takewhile(lambda each: each.dtype == "U8", file.shards[:_HEADER_SHARDS])
        ]
        lacking = [shard for shard in dict.fromkeys(headers) if shard.digest in missing]
        await fetch(manifest, lacking)
        self._read_for.add(manifest.digest)
        try:
            taken = await self._take(manifest)
        except NoRoom:
            raise
        except (UserError, OSError) as error:
            log.warning("cannot use the base model in %s: %s", self._folder, error)
            self._is_useless = True
            return False
        rest = store.lacking()[manifest.digest]
        log.log(
            logging.WARNING if rest > body.size // 20 else logging.INFO,
            "%.1f MB of step %d come from %s; the other %.1f MB differ there, or are missing",
            taken / 1e6,
            body.step,
            self._folder,
            rest / 1e6,
        )
        self._is_useless = not taken
        store.arrivals.notify()
        return bool(taken)

    async def _take(self, manifest: Signed[Manifest]) -> int:
        store, folder = self._store, self._folder
        assert folder
        tensors = await asyncio.to_thread(LocalTensors, folder)
        draft = store.draft(manifest.digest)
        layouts: dict[str, list[Tensor]] = {}
        for file in manifest.body.files:
            if file.is_weights:
                layouts[file.name] = await asyncio.to_thread(tensors_in, draft / file.name)
        missing = {shard.digest for shard in await asyncio.to_thread(store.begin, manifest)}
        places = [place for place in manifest.body.shards() if place[2].digest in missing]

        def take(place: tuple[str, int, Shard]) -> tuple[int, bool]:
            name, offset, shard = place
            data = None
            if name in layouts:
                data = tensors.stretch(layouts[name], offset, shard.size)
            if data is None or digest_of(data) != shard.digest:
                return shard.size, False
            store.write(manifest.digest, shard.digest, data)
            return shard.size, True

        taken = done = 0
        total = sum(shard.size for _, _, shard in places)
        async for size, is_same in map_in_threads(take, places):
            if is_same:
                taken += size
            done += size
            self._report("reading the base model", done, total)
        return taken

    def _seek(self, revision: str) -> Path | None:
        if self._options.folder or not self._recipe:
            return self._options.folder
        model = self._recipe.model
        if model.quantization:  # Its bytes are nowhere else.
            return None
        if self._options.may_download and not revision:
            log.warning("the run's owner names no revision of its model on Hugging Face")
        elif self._options.may_download:
            most = _MOST_BYTES_A_PARAMETER * model.parameters
            if folder := download(model.name, revision, most):
                return folder
        return in_cache(model.name, revision) or in_cache(model.name)
