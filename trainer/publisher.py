"""From a model folder to a manifest, with the delta from the checkpoint before it."""

import hashlib
from pathlib import Path

from node.protocol.fields import Blob, digest_of
from node.protocol.manifest import File, Manifest, Patch, Shard
from node.transfer.codecs import make_patch
from node.transfer.layout import Cut, cut_file, shard_size_for
from node.transfer.store import Store


class Publisher:
    """Reads each folder once, a shard at a time. The store must hold the parent meanwhile."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._shard_size = 0
        self._parent_shards: dict[str, str] = {}

    def describe(self, folder: Path, step: int, parent: str | None) -> Manifest:
        """The folder's manifest. The blobs of its delta are put in the store."""
        paths = sorted(folder.iterdir())
        if parent is None:
            self._shard_size = shard_size_for(sum(path.stat().st_size for path in paths))
        delta = _Delta(self._store, self._shard_size)
        inherited = set(self._parent_shards.values())
        files, labels = [], {}
        for path in paths:
            whole, shards = hashlib.sha256(), []
            with path.open("rb") as file:
                for cut in cut_file(path, self._shard_size):
                    whole.update(data := file.read(cut.size))
                    digest = labels[cut.label] = digest_of(data)
                    changed = parent is not None and digest not in inherited
                    patch = self._patch(cut, data, delta) if changed else None
                    shards.append(Shard(digest, cut.size, cut.dtype, patch))
            files.append(File(path.name, whole.hexdigest(), tuple(shards)))
        self._parent_shards = labels
        return Manifest(0, step, parent, tuple(files), delta.close())

    def _patch(self, cut: Cut, data: bytes, delta: "_Delta") -> Patch:
        source = self._parent_shards.get(cut.label)
        old = self._store.get(source) if source else None
        codec, patch = make_patch(old or b"", data, cut.dtype)
        return Patch(codec, None if codec == "zstd" else source, *delta.add(patch), len(patch))


class _Delta:
    """Packs patches into blobs of about a shard's size, so that small ones share a request."""

    def __init__(self, store: Store, size: int) -> None:
        self._store = store
        self._size = size
        self._blobs: list[Blob] = []
        self._open = bytearray()

    def add(self, patch: bytes) -> tuple[int, int]:
        """The patch's blob and offset."""
        if len(self._open) + len(patch) > self._size:
            self.close()
        self._open += patch
        return len(self._blobs), len(self._open) - len(patch)

    def close(self) -> tuple[Blob, ...]:
        if self._open:
            self._blobs.append(self._store.put(bytes(self._open)))
            self._open.clear()
        return tuple(self._blobs)
