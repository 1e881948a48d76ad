"""The ways to a checkpoint, cheapest first. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from node.protocol.envelope import Signed
from node.protocol.manifest import Manifest
from node.protocol.run import Head

# Few peers hold the newest version whole, so it must be clearly cheaper to be asked for.
_NEWEST_SURCHARGE = 1.25


@dataclass(frozen=True)
class Way:
    """Complete the first of `chain`, then apply the others' deltas. `cost` is bytes to fetch."""

    cost: float
    chain: Sequence[Signed[Manifest]]


def ways_to(
    lineage: Sequence[Signed[Manifest]],
    head: Head,
    lacking: Mapping[str, int],
    has: Callable[[str], bool],
) -> list[Way]:
    """`lineage` ends with the target. `lacking` gives the bytes missing from each local copy.

    A half-done download is thus finished even when newer versions have appeared since.
    """
    ways, deltas = [], 0
    for place in reversed(range(len(lineage))):
        root = lineage[place]
        if root.digest in lacking:
            ways.append(Way(lacking[root.digest] + deltas, lineage[place:]))
        elif root.digest == head.base.manifest:
            ways.append(Way(root.body.size + deltas, lineage[place:]))
        elif root.digest == head.newest.manifest:
            ways.append(Way(root.body.size * _NEWEST_SURCHARGE, lineage[place:]))
        deltas += sum(blob.size for blob in root.body.delta if not has(blob.digest))
    return sorted(ways, key=lambda way: way.cost)
