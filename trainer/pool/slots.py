"""For each step, how many slots each key may fill, and how many it has filled. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable

from node.errors import Refused


class Slots:
    """Two counts for each step and key: the slots that were leased, and those that are filled."""

    def __init__(self) -> None:
        #: The steps and keys whose counts the database has yet to write.
        self.edited: set[tuple[int, str]] = set()
        self._allowed: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._filled: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def allowed(self, key: str, step: int) -> int:
        return self._allowed[step][key] if step in self._allowed else 0

    def filled(self, key: str, step: int) -> int:
        return self._filled[step][key] if step in self._filled else 0

    def filled_by(self, key: str, steps: range) -> dict[int, int]:
        return {s: keys[key] for s, keys in self._filled.items() if key in keys and s in steps}

    def check(self, key: str, step: int, slots: range) -> None:
        """Slots are filled in order, so that a worker can stop but cannot pick its prompts."""
        allowed = self.allowed(key, step)
        if slots.stop > allowed:
            raise Refused("not-open", f"step {step + 1} allows this key {allowed} slots")
        expected = self.filled(key, step)
        if slots.start > expected:
            raise Refused(
                "gap", f"slot {expected} of step {step + 1} must arrive before later ones"
            )

    def allow(self, key: str, step: int, count: int) -> None:
        """What was allowed once stays so, since a worker may be at work on it."""
        if count > self._allowed[step][key]:
            self._allowed[step][key] = count
            self.edited.add((step, key))

    def fill(self, key: str, step: int, count: int) -> None:
        self._filled[step][key] = count
        self.edited.add((step, key))

    def forget(self, is_stale: Callable[[int], bool]) -> None:
        """Edited counts stay until they are written, since a crash may open their step again."""
        unwritten = {step for step, _ in self.edited}
        for counts in (self._allowed, self._filled):
            for step in [step for step in counts if is_stale(step) and step not in unwritten]:
                del counts[step]
