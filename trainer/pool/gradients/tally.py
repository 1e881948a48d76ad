"""One update's gradient while it is being summed. Each sample is in it once. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from node.model.gradient import Gradient
from node.protocol.gradients import WeightedSample

#: In place of a key, for the owner's own device.
OWN = "own"


@dataclass(frozen=True)
class Weights:
    """What a job must be sent of the adapter, in packed pieces. See `GradientJob`."""

    current: Sequence[bytes] = ()
    first: Sequence[bytes] = ()
    reference: Sequence[bytes] = ()


class Tally:
    """The samples of update `number` of a step, by their places, and the sum of those counted."""

    def __init__(
        self, step: int, number: int, samples: Sequence[WeightedSample], weights: Weights
    ) -> None:
        self.step = step
        self.number = number
        self.samples = samples
        self.weights = weights
        #: The tokens that go through the model for each. A group's samples share their prompt.
        self.costs = costs_of(samples)
        self.total: Gradient | None = None
        #: By key, the cost of the samples that it has had counted.
        self.done_by = Counter[str]()
        self._uncounted = dict.fromkeys(range(len(samples)))

    @property
    def is_whole(self) -> bool:
        return not self._uncounted

    def uncounted(self, but: Collection[int] = ()) -> list[int]:
        return [place for place in self._uncounted if place not in but]

    def wants(self, places: Iterable[int]) -> bool:
        """A gradient is one sum, so it is of no use once any of its samples has been counted."""
        return all(place in self._uncounted for place in places)

    def cost_of(self, places: Iterable[int]) -> int:
        return sum(self.costs[place] for place in places)

    def count(self, key: str, places: Sequence[int], gradient: Gradient) -> None:
        for place in places:
            del self._uncounted[place]
        self.total = self.total + gradient if self.total else gradient
        self.done_by[key] += self.cost_of(places)


def costs_of(samples: Sequence[WeightedSample]) -> list[int]:
    sharing = Counter(id(each.prompt) for each in samples)
    return [
        each.length - len(each.prompt) + len(each.prompt) // sharing[id(each.prompt)]
        for each in samples
    ]
