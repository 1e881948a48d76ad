"""Builds a checkpoint from an ancestor and the deltas between them, one shard at a time."""

from functools import lru_cache

from node.errors import Refused
from node.protocol.envelope import Signed
from node.protocol.fields import short
from node.protocol.manifest import Manifest, Shard
from node.transfer.codecs import apply_patch
from node.transfer.store import Store


def rebuild(store: Store, chain: list[Signed[Manifest]]) -> None:
    """Make the last of `chain` a model. The first is one, and the store has the others' deltas."""
    target = chain[-1]
    steps = [
        (manifest.body, {shard.digest: shard for _, _, shard in manifest.body.shards()})
        for manifest in reversed(chain[1:])
    ]

    def read(digest: str) -> bytes:
        if (data := store.get(digest)) is None:
            raise Refused("bad-patch", f"the delta needs {short(digest)}, which its parent lacks")
        return data

    read_delta = lru_cache(len(chain))(read)  # Patches lie in the order of their shards.

    def make(wanted: Shard) -> bytes:
        digest: str | None = wanted.digest
        patches = []
        for manifest, shards in steps:
            if digest is None or store.has(digest):
                break
            if (shard := shards.get(digest)) and (patch := shard.patch):
                patches.append((shard, patch, manifest.delta[patch.blob].digest))
                digest = patch.source
        data = read(digest) if digest else b""
        for shard, patch, blob in reversed(patches):
            encoded = read_delta(blob)[patch.offset : patch.offset + patch.size]
            data = apply_patch(patch.codec, encoded, data, shard.size, shard.dtype)
        return data

    for shard in store.begin(target):
        store.write(target.digest, shard.digest, make(shard))
    store.finish(target.digest)
