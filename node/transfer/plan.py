"""The plans for getting a checkpoint, cheapest first. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from node.protocol.envelope import Signed
from node.protocol.manifest import Manifest
from node.protocol.run import Head

# Few peers hold the newest version whole, so it must be clearly cheaper to be asked for.
_NEWEST_SURCHARGE = 1.25


@dataclass(frozen=True)
class DownloadPlan:
    """A way to a checkpoint: complete the first of `chain`, then apply the others' deltas.

    `cost` is the bytes to fetch. With a `cumulative_delta`, the first is policy 0, and that delta
    stands for the second's.
    """

    cost: float
    chain: Sequence[Signed[Manifest]]
    cumulative_delta: str | None = None


def plans_for(
    lineage: Sequence[Signed[Manifest]],
    head: Head,
    lacking: Mapping[str, int],
    has: Callable[[str], bool],
    first: Signed[Manifest] | None = None,
) -> list[DownloadPlan]:
    """The ways to a checkpoint, cheapest first.

    `lineage` ends with the target. `lacking` gives the bytes missing from each local copy.

    A half-done download is thus finished even when newer versions have appeared since.
    """
    offered = head.base_model.cumulative_deltas if head.base_model else ()
    cumulative_to = {each.to.manifest: each for each in offered}
    plans = []
    deltas = 0
    for place in reversed(range(len(lineage))):
        root = lineage[place]
        if root.digest in lacking:
            plans.append(DownloadPlan(lacking[root.digest] + deltas, lineage[place:]))
        elif root.digest == head.snapshot.manifest:
            plans.append(DownloadPlan(root.body.size + deltas, lineage[place:]))
        elif root.digest == head.newest.manifest:
            plans.append(DownloadPlan(root.body.size * _NEWEST_SURCHARGE, lineage[place:]))
        cumulative = cumulative_to.get(root.digest)
        if cumulative and first and first.digest in lacking:
            cost = lacking[first.digest] + cumulative.size + deltas
            plans.append(DownloadPlan(cost, [first, *lineage[place:]], cumulative.cumulative_delta))
        deltas += sum(blob.size for blob in root.body.delta if not has(blob.digest))
    return sorted(plans, key=lambda plan: plan.cost)
