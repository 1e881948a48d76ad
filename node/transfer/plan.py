"""The plans for getting a checkpoint, cheapest first. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from node.protocol.envelope import Signed
from node.protocol.manifest import Manifest
from node.protocol.run import Head

# Few peers hold the newest version whole, so it must be clearly cheaper to be asked for.
_NEWEST_SURCHARGE = 1.25


@dataclass(frozen=True)
class Plan:
    """Complete the first of `chain`, then apply the others' deltas. `cost` is bytes to fetch."""

    cost: float
    chain: Sequence[Signed[Manifest]]


def plans_for(
    lineage: Sequence[Signed[Manifest]],
    head: Head,
    lacking: Mapping[str, int],
    has: Callable[[str], bool],
) -> list[Plan]:
    """`lineage` ends with the target. `lacking` gives the bytes missing from each local copy.

    A half-done download is thus finished even when newer versions have appeared since.
    """
    plans, deltas = [], 0
    for place in reversed(range(len(lineage))):
        root = lineage[place]
        if root.digest in lacking:
            plans.append(Plan(lacking[root.digest] + deltas, lineage[place:]))
        elif root.digest == head.base.manifest:
            plans.append(Plan(root.body.size + deltas, lineage[place:]))
        elif root.digest == head.newest.manifest:
            plans.append(Plan(root.body.size * _NEWEST_SURCHARGE, lineage[place:]))
        deltas += sum(blob.size for blob in root.body.delta if not has(blob.digest))
    return sorted(plans, key=lambda plan: plan.cost)
