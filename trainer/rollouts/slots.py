"""How many groups each key may send for each step, and how many it has sent. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection

from node.errors import Refused

# However few groups have had signal lately, slots are opened as if this share would.
_LEAST_SIGNAL = 0.05


class Slots:
    """For each step, how many slots every key may fill, and how many each has filled."""

    def __init__(self) -> None:
        self.allowed: Counter[int] = Counter()
        #: By step and key, the counts that the database has yet to write.
        self.edited: dict[tuple[int, str], int] = {}
        self._filled: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def filled_by(self, key: str, steps: range) -> dict[int, int]:
        return {s: keys[key] for s, keys in self._filled.items() if key in keys and s in steps}

    def is_duplicate(self, key: str, step: int, slots: range) -> bool:
        return step in self._filled and slots.start < self._filled[step][key]

    def check(self, key: str, step: int, slots: range) -> None:
        """Slots are filled in order, so that a worker can stop but cannot pick its prompts."""
        if slots.stop > self.allowed[step]:
            raise Refused("not-open", f"step {step} allows {self.allowed[step]} slots a key")
        if slots.start > (expected := self._filled[step][key]):
            raise Refused("gap", f"slot {expected} of step {step} must arrive before later ones")

    def fill(self, key: str, step: int, slots: range) -> None:
        self._filled[step][key] = self.edited[step, key] = slots.stop

    def forget(self, step: int) -> None:
        del self.allowed[step]
        self._filled.pop(step, None)

    def open(
        self,
        shortfall: dict[int, int],
        workers: Collection[str],
        signal_share: float,
        awaited: int | None,
    ) -> None:
        """Allow more slots wherever those still unfilled cannot make up the shortfall.

        `awaited` is the step that the learner is idle for, if it is. While a worker is idle too,
        the others' unfilled slots count for nothing, so a slow or silent key holds nobody up.
        """

        def unfilled(step: int, key: str) -> int:
            return self.allowed[step] - self._filled[step][key]

        someone_idle = any(not any(unfilled(step, key) for step in shortfall) for key in workers)
        for step, lacking in shortfall.items():
            promised = sum(unfilled(step, key) for key in workers)
            if step == awaited and someone_idle:
                promised = 0
            if workers and promised < lacking:
                wanted = lacking / max(signal_share, _LEAST_SIGNAL)
                self.allowed[step] += math.ceil((wanted - promised) / len(workers))
