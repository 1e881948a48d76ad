"""What limits a run's pace, from the time that its steps spend waiting for each part. No I/O."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from node.protocol.diagnosis import Cause, Diagnosis
from node.wording import counted
from trainer.diagnosis.inviting import inviting

# The shares are of at least this many whole steps, and of at least this long.
_STEPS = 2
_SECONDS = 6.0
# Nothing is said of less than this.
_LEAST_SECONDS = 3.0
# Another part is named only once its share is this much larger, so that two do not take turns.
_LEAD = 0.1
# No machine is said to gain less than this.
_LEAST_GAIN = 1.05
_PARTS = {
    Cause.GENERATION: "Generation",
    Cause.CHECKING: "Checking",
    Cause.GRADING: "Grading",
    Cause.LEARNER: "The learner",
    Cause.LINE: "A line",
}
_WAITS = {
    Cause.GENERATION: "waits for answers",
    Cause.CHECKING: "waits for answers to be checked",
    Cause.GRADING: "waits for the owner's reward functions",
    Cause.LEARNER: "goes to training, saving and publishing",
    Cause.LINE: "waits for policies, answers or gradients to travel",
}


@dataclass(frozen=True)
class Machines:
    """How many do each kind of job. Only in a run with an adapter `can_friends_train`."""

    generating: int
    checking: int
    training: int
    can_friends_train: bool


class PaceWatch:
    """Adds up the seconds for which each part was the one that the run was waiting for."""

    def __init__(self) -> None:
        self._step = -1
        self._current = defaultdict[Cause, float](float)
        self._whole = deque[Mapping[Cause, float]]()
        self._limit: Cause | None = None

    def note(self, step: int, seconds: Mapping[Cause, float]) -> None:
        if step != self._step and self._current:
            self._whole.append(self._current)
            self._current = defaultdict(float)
            while len(self._whole) > _STEPS and _total(*list(self._whole)[1:]) >= _SECONDS:
                self._whole.popleft()
        self._step = step
        for part, more in seconds.items():
            self._current[part] += more

    def shares(self) -> dict[Cause, float]:
        """The step in hand has not had all its parts yet, so it counts only once it is overdue."""
        steps = list(self._whole)
        if _total(self._current) > _total(*steps) / max(1, len(steps)):
            steps.append(self._current)
        total = _total(*steps)
        if total < _LEAST_SECONDS:
            return {}
        return {part: sum(each.get(part, 0.0) for each in steps) / total for part in _PARTS}

    def diagnosis(self, machines: Machines) -> Diagnosis:
        shares = self.shares()
        if not shares:
            return Diagnosis(Cause.UNMEASURED, "fine", "It is too early to tell the run's pace.")
        largest = max(shares, key=shares.__getitem__)
        if self._limit is None or shares[largest] > shares[self._limit] + _LEAD:
            self._limit = largest
        limit = self._limit
        helped = _helped(limit, machines)
        gain = _gain(helped, shares)
        machine = "worker" if limit == Cause.GENERATION else "certified friend"
        gained = f"One more {machine} would make the run up to {gain:.1f} times as fast."
        if gain < _LEAST_GAIN:
            gained = "One more machine would gain next to nothing."
        found = Diagnosis(
            limit,
            "fine",
            f"{_PARTS[limit]} limits the pace: {shares[limit]:.0%} of a step {_WAITS[limit]}, "
            f"with {counted(machines.generating, 'worker')}. {gained}",
            {f"{part}_share": round(share, 3) for part, share in shares.items()}
            | {"workers": machines.generating, "gain": round(gain, 2)},
            remedy=_remedy(limit, machines),
        )
        return inviting(found, certify=limit != Cause.GENERATION) if limit in helped else found


def _total(*steps: Mapping[Cause, float]) -> float:
    return sum(sum(each.values()) for each in steps)


def _helped(limit: Cause, machines: Machines) -> dict[Cause, int]:
    """The parts that the next machine would work on, and how many do so now."""
    helped = {Cause.GENERATION: machines.generating}
    if limit != Cause.GENERATION:
        helped[Cause.CHECKING] = machines.checking
        if machines.can_friends_train:
            helped[Cause.LEARNER] = machines.training
    return helped


def _gain(helped: Mapping[Cause, int], shares: Mapping[Cause, float]) -> float:
    """The most that one more machine like the others could give.

    It adds no more than its own speed to the slowest of its parts, and the rest of a step takes as
    long as before.
    """
    slowest = max(helped, key=shares.__getitem__)
    rest = 1 - sum(shares[part] for part in helped)
    return min(1 + 1 / max(1, helped[slowest]), 1 / max(rest, 1e-9))


def _remedy(limit: Cause, machines: Machines) -> str:
    match limit:
        case Cause.GENERATION:
            return "Lower sampling.max_tokens, or invite a friend:"
        case Cause.CHECKING:
            return "A friend whom you trust checks too, and its own answers need no check:"
        case Cause.GRADING:
            return "Raise grading.parallel, or make the reward functions faster."
        case Cause.LEARNER if machines.can_friends_train:
            return "A friend whom you trust trains too:"
        case Cause.LEARNER:
            return "Train an adapter with [lora], which friends can help with, or add cards."
        case _ if machines.can_friends_train:
            return "Lower lora.rank, raise training.groups_per_step, or lift any --max-upload."
        case _:
            return "Add a relay on a fast line, lift any --max-upload, or train with [lora]."
