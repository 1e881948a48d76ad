"""What a head tells nodes that have the base model: its revision, policy 0, cumulative deltas."""

import re
from dataclasses import dataclass

from msgspec import UNSET, UnsetType

from node.model.hub import split_revision
from node.protocol.envelope import Signed
from node.protocol.manifest import Manifest
from node.protocol.run import MAX_CUMULATIVE_DELTAS, BaseModelInfo, CumulativeDeltaRef, Policy
from node.transfer.catalog import Catalog
from node.transfer.store import Store


@dataclass(frozen=True)
class BaseOffer:
    """What an owner offers to nodes that have the base model.

    `keeps_first` has it keep policy 0, in order to make cumulative deltas from it.
    """

    revision: str = ""
    keeps_first: bool = False


def revision_of(model: str) -> str:
    """Of a run's pinned model, its commit on Hugging Face. Empty for a folder."""
    revision = split_revision(model)[1]
    return revision if re.fullmatch("[0-9a-f]{40}", revision) else ""


class BaseModelHistory:
    """Policy 0 and the deltas from it. All follows from the store, so it outlasts a restart."""

    def __init__(self, offer: BaseOffer, store: Store, catalog: Catalog) -> None:
        self._offer = offer
        self._store = store
        self._catalog = catalog

    def describe(self, newest: Signed[Manifest], keep: int) -> BaseModelInfo | UnsetType:
        """Nodes may need any of the last `keep` versions, so one delta leads to before them."""
        first = self.first()
        if first is None:
            return BaseModelInfo(self._offer.revision) if self._offer.revision else UNSET
        usable = self.cumulative_deltas(newest)
        oldest = self.ancestry(newest)[:keep][-1]
        old = [each for each in usable if each.to.step <= oldest.body.step]
        newer = usable[len(old) :][1 - MAX_CUMULATIVE_DELTAS :]
        anchor = old[-1].to if old else None
        return BaseModelInfo(self._offer.revision, first.digest, (*old[-1:], *newer), anchor)

    def first(self) -> Signed[Manifest] | None:
        """Policy 0, for as long as the store has had room for it."""
        held = (self._catalog.manifests.get(digest) for digest in self._store.models())
        found = next((each for each in held if each and not each.body.step), None)
        return found if self._offer.keeps_first else None

    def ancestry(self, newest: Signed[Manifest]) -> list[Signed[Manifest]]:
        """From this version back, as far as peers keep the deltas."""
        versions = [newest]
        while parent := self._catalog.manifests.get(versions[-1].body.parent or ""):
            versions.append(parent)
        return versions

    def cumulative_deltas(self, newest: Signed[Manifest]) -> list[CumulativeDeltaRef]:
        """The oldest first. After a crash, others may lead to versions that were given up."""
        made = {(s.body.epoch, s.body.step): s for s in self._catalog.cumulative_deltas.values()}
        found = []
        for version in reversed(self.ancestry(newest)):
            if delta := made.get((version.body.epoch, version.body.step)):
                to = Policy(version.body.step, version.digest)
                found.append(CumulativeDeltaRef(to, delta.digest, delta.body.delta_size))
        return found
