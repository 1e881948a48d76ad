"""The manifests that a node knows, who is using which, and what may therefore go. No I/O."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from node.protocol.envelope import Signed
from node.protocol.fields import Blob
from node.protocol.manifest import CumulativeDelta, Manifest, Part
from node.protocol.run import Policy
from node.runtime.concurrency import loop_time

#: A peer's hold lapses this long after its last request ...
HOLD_SECONDS = 120.0
# ... and, however it is renewed, this long after the version has ceased to be the snapshot.
_LONGEST_HOLD_SECONDS = 12 * 3600.0
_MAX_HELD_COPIES = 2
# The snapshot moves after this many versions, and deltas are kept for as many before it. Every move
# costs each node one rebuild, and every version since costs a newcomer one delta.
_SPAN = 16


@dataclass
class _Hold:
    last_used: float = 0.0
    last_used_whole: float = float("-inf")
    overdue_since: float | None = None


class Catalog:
    """The manifests and cumulative deltas of a store, and the holds on them."""

    def __init__(
        self, manifests: Iterable[Signed[Manifest]], clock: Callable[[], float] = loop_time
    ) -> None:
        self.manifests: dict[str, Signed[Manifest]] = {}
        self.cumulative_deltas: dict[str, Signed[Manifest]] = {}
        for manifest in manifests:
            self.add(manifest)
        #: How many tasks of this node are using each version.
        self.in_use: Counter[str] = Counter()
        self._clock = clock
        self._holds: dict[str, _Hold] = {}
        self._pieces: dict[tuple[str, Part], Sequence[Blob]] = {}

    def add(self, manifest: Signed[Manifest]) -> None:
        if isinstance(manifest.body, CumulativeDelta):
            self.cumulative_deltas[manifest.digest] = manifest
        else:
            self.manifests[manifest.digest] = manifest

    def get(self, digest: str) -> Signed[Manifest] | None:
        return self.manifests.get(digest) or self.cumulative_deltas.get(digest)

    def pieces(self, digest: str, part: Part) -> Sequence[Blob]:
        if (digest, part) not in self._pieces:
            manifest = self.get(digest)
            if manifest is None:
                return ()
            self._pieces[digest, part] = manifest.body.pieces(part)
        return self._pieces[digest, part]

    def hold(self, digest: str, part: Part) -> None:
        """A peer is downloading this version, and will want the deltas after it."""
        hold = self._holds.setdefault(digest, _Hold())
        hold.last_used = self._clock()
        if part == "shards":
            hold.last_used_whole = hold.last_used

    def last_asked(self, digest: str) -> float | None:
        return self._holds[digest].last_used if digest in self._holds else None

    def held_copies(self, snapshot: Policy, models: Collection[str]) -> list[str]:
        """Models that peers are still downloading; the oldest, as they are nearest the end."""
        since = self._clock() - HOLD_SECONDS
        held = [
            digest
            for digest in self._held(snapshot)
            if digest in models and self._holds[digest].last_used_whole > since
        ]
        return held[:_MAX_HELD_COPIES]

    def expire(
        self,
        snapshot: Policy,
        copies: Collection[str],
        grace: bool = True,
        listed: Collection[str] = (),
    ) -> set[str]:
        """Forget what nobody can need, unless it is `listed`. Returns its blobs' digests."""
        needed = list(self.in_use)
        if grace:
            needed += self._held(snapshot)
        steps = [known.body.step for known in map(self.get, needed) if known]
        floor = min([snapshot.step, *steps])
        older = [each for each in self.manifests.values() if each.body.step < snapshot.step]
        older.sort(key=lambda each: -each.body.step)
        spare = _within_span([each.body for each in older]) if grace else 0
        gone = [e for e in older[spare:] if e.body.step < floor and e.digest not in copies]
        gone += [
            each
            for digest, each in self.cumulative_deltas.items()
            if digest not in (*listed, *needed)
        ]
        for manifest in gone:
            self.manifests.pop(manifest.digest, None)
            self.cumulative_deltas.pop(manifest.digest, None)
            self._holds.pop(manifest.digest, None)
            self._pieces = {k: v for k, v in self._pieces.items() if k[0] != manifest.digest}
        left = (*self.manifests.values(), *self.cumulative_deltas.values())
        kept = {blob.digest for each in left for blob in each.body.delta}
        deltas = {blob.digest for each in gone for blob in each.body.delta}
        return deltas - kept | {manifest.digest for manifest in gone}

    def _held(self, snapshot: Policy) -> list[str]:
        now = self._clock()
        held = []
        for digest, hold in self._holds.items():
            if digest == snapshot.manifest:
                hold.overdue_since = None
            else:
                if hold.overdue_since is None:
                    hold.overdue_since = now
                lapsed = now - hold.overdue_since > _LONGEST_HOLD_SECONDS
                if not lapsed and now - hold.last_used < HOLD_SECONDS:
                    held.append(digest)
        known = self.manifests | self.cumulative_deltas
        return sorted(held, key=lambda digest: known[digest].body.step)


def next_snapshot(versions: Sequence[Manifest], keep: int) -> int:
    """Which of `versions`, from the snapshot to the newest, is the snapshot from now on.

    The last `keep` versions always stay at or after it.
    """
    passed = versions[1 : max(1, len(versions) - keep + 1)]
    return len(passed) if len(passed) == _SPAN or _within_span(passed) < len(passed) else 0


def _within_span(versions: Sequence[Manifest]) -> int:
    """How many of the first versions have deltas that are together small beside a checkpoint."""
    size = 0
    for count, version in enumerate(versions[:_SPAN]):
        size += version.delta_size
        if size > version.size // 2:
            return count
    return min(len(versions), _SPAN)
