"""Builds a checkpoint from an ancestor and the deltas between them, a few shards at a time."""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache

from node.errors import Refused
from node.protocol.envelope import Signed
from node.protocol.fields import Bytes, MiB, digest_of, short
from node.protocol.manifest import Manifest, Shard
from node.runtime.concurrency import map_in_threads
from node.transfer.codecs.shard import Patcher
from node.transfer.store import Store

_CACHE_SIZE = 128 * MiB


async def rebuild(
    store: Store,
    chain: Sequence[Signed[Manifest]],
    target: Signed[Manifest],
    progress: Callable[[int, int], None],
    patcher: Patcher,
) -> None:
    """The first of `chain` is a model, and the store has the others' deltas, which lead here."""
    steps = [
        (manifest.body, {shard.digest: shard for _, _, shard in manifest.body.shards()})
        for manifest in reversed(chain[1:])
    ]

    def read(digest: str) -> bytes:
        data = store.get(digest)
        if data is None:
            raise Refused("bad-patch", f"the delta needs {short(digest)}, which its parent lacks")
        return data

    largest = max((blob.size for each in chain for blob in each.body.delta), default=1)
    # Patches lie in the order of their shards.
    read_delta = lru_cache(min(2 * len(chain), _CACHE_SIZE // largest + 1))(read)

    def make(wanted: Shard) -> int:
        digest: str | None = wanted.digest
        patches = []
        for manifest, shards in steps:
            if digest is None or store.has(digest):
                break
            shard = shards.get(digest)
            if shard and shard.patch:
                patches.append((shard, shard.patch, manifest.delta[shard.patch.blob].digest))
                digest = shard.patch.source
        data: Bytes = read(digest) if digest else b""
        for shard, patch, blob in reversed(patches):
            encoded = read_delta(blob)[patch.offset : patch.offset + patch.size]
            data = patcher.apply(patch.codec, encoded, data, shard.size, shard.dtype)
        if digest_of(data) != wanted.digest:
            raise Refused("bad-patch", f"shard {short(wanted.digest)} has the wrong hash")
        store.write(target.digest, wanted.digest, data)
        return wanted.size

    missing = await asyncio.to_thread(store.begin, target)
    done = 0
    total = sum(shard.size for shard in missing)
    async for size in map_in_threads(make, missing):
        done += size
        progress(done, total)
    await asyncio.to_thread(store.finish, target.digest)
