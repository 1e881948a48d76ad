"""The owner's chain of checkpoints, and the heads that tell of it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from node.protocol.envelope import Signed
from node.protocol.manifest import Manifest
from node.protocol.run import Head, Policy
from node.runtime.home import Home
from node.transfer.blobs import Swarm
from node.transfer.catalog import next_base
from node.transfer.checkpoints import Checkpoints
from trainer.publishing.manifests import describe

#: At least this many of the last versions stay available.
KEPT_VERSIONS = 5


class Publisher:
    """`versions` runs from the base to the newest. A head tells peers of them on `announce`."""

    def __init__(
        self, swarm: Swarm, home: Home, checkpoints: Checkpoints, keep: int = KEPT_VERSIONS
    ) -> None:
        self.epoch = 0
        self.versions: Sequence[Signed[Manifest]] = []
        self._swarm = swarm
        self._home = home
        self._checkpoints = checkpoints
        self._keep = max(keep, KEPT_VERSIONS)

    def resume(self, digests: Sequence[str]) -> bool:
        """Carry on from these versions, if the store can still make each of them."""
        known, store = self._swarm.catalog.manifests, self._swarm.store
        digest: str | None = digests[-1] if digests else None
        at_base = False
        while digest in known:
            at_base |= digest == digests[0]
            if at_base and digest in store.models():
                self.versions = [known[each] for each in digests]
                self.announce()
                return True
            if not all(store.has(blob.digest) for blob in known[digest].body.delta):
                break
            digest = known[digest].body.parent
        return False

    async def add(self, folder: Path, step: int, keep: int = 0) -> Signed[Manifest]:
        """Sign this folder as the newest version, and move it into the store.

        `keep` asks for more versions than usual to stay available.
        """
        parent = self.versions[-1] if self.versions else None
        async with self._checkpoints.use(parent.digest) if parent else nullcontext():
            body = await describe(self._swarm.store, folder, self.epoch, step, parent)
        manifest = self._home.key.sign(body, self._swarm.id)
        await self._checkpoints.adopt(manifest, folder)
        versions = [*self.versions, manifest]
        base = next_base([each.body for each in versions], max(keep, self._keep))
        self.versions = versions[base:]
        return manifest

    def announce(self, **fields: Any) -> None:
        """Sign a head with these fields, unless it would say nothing new."""
        swarm = self._swarm
        base, newest = (
            Policy(v.body.step, v.digest) for v in (self.versions[0], self.versions[-1])
        )
        head = replace(Head(swarm.sequence, "running", newest, base), **fields)
        if swarm.signed_head is None or head != swarm.head:
            numbered = replace(head, sequence=self._home.next_sequence())
            swarm.offer_head(self._home.key.sign(numbered, swarm.id).raw)
