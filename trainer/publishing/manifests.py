"""From a model folder to a manifest, with the delta from the checkpoint before it."""

import asyncio
import hashlib
from pathlib import Path

from msgspec.structs import replace

from node.protocol.envelope import Signed
from node.protocol.fields import Blob, digest_of
from node.protocol.manifest import File, Manifest, Patch, Shard
from node.runtime.concurrency import map_in_threads
from node.transfer.codecs.shard import make_patch
from node.transfer.layout import Cut, blob_size_for, cut_file, shard_size_for
from node.transfer.store import Store


async def describe(
    store: Store, folder: Path, epoch: int, step: int, parent: Signed[Manifest] | None
) -> Manifest:
    """Reads each file once, a few shards at a time, and puts the delta's blobs in the store.

    The store must hold the parent whole meanwhile.
    """
    paths = sorted(folder.iterdir())
    total = sum(path.stat().st_size for path in paths)
    shard_size = shard_size_for(total)
    sources = _shards_by_label(store.folder(parent.digest), parent.body) if parent else {}
    inherited = set(sources.values())
    delta = _Delta(store, blob_size_for(total))

    def encode(place: tuple[Path, Cut]) -> tuple[Cut, bytes, str, tuple[str, bytes] | None]:
        path, cut = place
        with path.open("rb") as file:
            file.seek(cut.offset)
            data = file.read(cut.size)
            digest = digest_of(data)
        if parent is None or digest in inherited:
            return cut, data, digest, None
        old = store.get(sources[cut.label]) if cut.label in sources else None
        return cut, data, digest, make_patch(old or b"", data, cut.dtype)

    files = []
    for path in paths:
        same = await asyncio.to_thread(_parents_own, store, parent, path) if parent else None
        if same:
            files.append(same)
            continue
        whole = hashlib.sha256()
        shards = []
        places = [(path, cut) for cut in cut_file(path, shard_size)]
        async for cut, data, digest, encoded in map_in_threads(encode, places):
            await asyncio.to_thread(whole.update, data)
            patch = None
            if encoded:
                codec, payload = encoded
                source = None if codec == "planes" else sources[cut.label]
                blob, offset = await delta.add(payload)
                patch = Patch(codec, source, blob, offset, len(payload))
            shards.append(Shard(digest, cut.size, cut.dtype, patch))
        files.append(File(path.name, whole.hexdigest(), tuple(shards)))
    blobs = await delta.close()
    return Manifest(epoch, step, parent.digest if parent else None, tuple(files), blobs)


def _parents_own(store: Store, parent: Signed[Manifest], path: Path) -> File | None:
    """If the path is a hard link to a file of the parent, which then needs no reading."""
    for file in parent.body.files:
        theirs = store.folder(parent.digest) / file.name
        if file.name == path.name and path.samefile(theirs) and store.is_sound(path, file):
            return replace(file, shards=tuple(replace(each, patch=None) for each in file.shards))
    return None


def _shards_by_label(folder: Path, manifest: Manifest) -> dict[str, str]:
    labels: dict[str, str] = {}
    for file in manifest.files:
        cuts = cut_file(folder / file.name, shard_size_for(manifest.size))
        # Were the cuts ever not the parent's, a patch would be larger, but still right.
        labels |= {cut.label: shard.digest for cut, shard in zip(cuts, file.shards, strict=False)}
    return labels


class _Delta:
    """Packs patches into blobs of about this size, so that small ones share a request."""

    def __init__(self, store: Store, size: int) -> None:
        self._store = store
        self._size = size
        self._blobs: list[Blob] = []
        self._open = bytearray()

    async def add(self, patch: bytes) -> tuple[int, int]:
        """The patch's blob and offset."""
        if len(self._open) + len(patch) > self._size:
            await self.close()
        self._open += patch
        return len(self._blobs), len(self._open) - len(patch)

    async def close(self) -> tuple[Blob, ...]:
        if self._open:
            self._blobs.append(await asyncio.to_thread(self._store.put, bytes(self._open)))
            self._open.clear()
        return tuple(self._blobs)
