"""What the swarm gains: each machine's share of the work, and what the owner would take alone."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from trainer.pool.batches import AcceptedGroup, Batches
from trainer.pool.gradients.tally import OWN
from trainer.pool.membership.members import Pool

#: Steps differ, so the figures are of this many.
RECENT_STEPS = 5


@dataclass(frozen=True)
class Share:
    """A machine's part of the work of the recent steps. The owner's own has no key."""

    name: str
    key: str
    share: float


class Gain:
    """Measures work in the seconds that the owner's device would have taken for it.

    `own` are the keys of the trainer's own workers. `generating_speed` is that device's, in tokens
    a second, or 0 while it is not known.
    """

    def __init__(
        self,
        pool: Pool,
        batches: Batches,
        own: Collection[str],
        generating_speed: Callable[[], float],
    ) -> None:
        self._pool = pool
        self._batches = batches
        self._own = own
        self._generating_speed = generating_speed
        self._work = deque[Counter[str]](maxlen=RECENT_STEPS)

    def note(
        self, batch: Sequence[AcceptedGroup], trained: Mapping[str, int], training_seconds: float
    ) -> dict[str, float]:
        """A step whose gradient had these tokens by key, and would have taken the owner so long.

        Returns its metrics.
        """
        generated = Counter[str]()
        for each in batch:
            generated[OWN if each.key in self._own else each.key] += each.group.token_count
        speed = self._generating_speed()
        # Alone, it would have generated the groups with no signal too, but would have checked none.
        tokens = generated.total() / max(self._batches.signal_share, 0.01)
        generating_seconds = tokens / speed if speed else training_seconds
        work = Counter[str]()
        for by_key, seconds in ((generated, generating_seconds), (trained, training_seconds)):
            for key, count in by_key.items():
                work[key] += round(1e6 * seconds * count / sum(by_key.values()))
        self._work.append(work)
        return {"seconds_alone": generating_seconds + training_seconds} if speed else {}

    def shares(self) -> list[Share]:
        """The largest first. There are none while the owner has done all the work."""
        work = sum(self._work, Counter[str]())
        if work.keys() <= {OWN}:
            return []
        return [
            Share(self._name(key), "" if key == OWN else key, amount / work.total())
            for key, amount in work.most_common()
        ]

    def _name(self, key: str) -> str:
        return "this machine" if key == OWN else self._pool.members[key].heartbeat.name
