"""Which groups make up each step's batch, and how many slots to open to fill it. No I/O.

Step s trains policy s into policy s + 1, on groups generated with policy s - `async_level`.
Groups beyond a full batch, and late ones, move on to later steps until they are too stale.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from statistics import fmean

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.pool import Invite
from trainer.config import TrainingConfig

# The share of groups with signal is a moving average over about two batches, and at least this.
_LEAST_SIGNAL = 0.05


@dataclass(frozen=True)
class Ready:
    """An accepted group with signal, who made and who checked it, and the step it was made for."""

    invite: Invite
    validator: str
    step: int
    group: Group

    @property
    def key(self) -> str:
        return self.invite.key


class Batches:
    """A run that resumes at step `first` has no policy before that one."""

    def __init__(self, rules: TrainingConfig, steps: int, first: int = 0) -> None:
        #: The step whose batch is taken next.
        self.step = self._first = first
        self.signal_share = 1.0
        self._rules = rules
        self._steps = steps
        self._ready: list[Ready] = []
        self._filtered: defaultdict[int, Counter[str]] = defaultdict(Counter)
        #: The mean reward of each group that was accepted since the last batch, and its signal.
        self.seen: list[tuple[float, bool]] = []

    def policy_for(self, step: int) -> int:
        return max(self._first, step - self._rules.async_level)

    def is_stale(self, step: int) -> bool:
        """Whether groups made for this step are too old for every batch to come."""
        return step < self._first or not self._may_train(step, max(step, self.step))

    def wants(self, group: Group) -> bool:
        """The online filter. It goes by task rewards: length penalties nearly always differ."""
        return group.has_signal or not self._rules.online_filter

    def add(self, invite: Invite, validator: str, step: int, group: Group) -> None:
        """Take in an accepted group."""
        self.seen.append((fmean(group.rewards), group.has_signal))
        weight = 1 / (2 * self._rules.groups_per_step + 1)
        self.signal_share += weight * (self.wants(group) - self.signal_share)
        if not self.wants(group):
            self._filtered[step][invite.key] += 1
        elif not self.is_stale(step):
            self._ready.append(Ready(invite, validator, step, group))

    def discard(self, key: str) -> None:
        """A slashed key's groups neither train, nor count towards ending the run."""
        for by_key in self._filtered.values():
            del by_key[key]
        self._ready = [ready for ready in self._ready if key not in (ready.key, ready.validator)]

    @property
    def is_full(self) -> bool:
        return sum(ready.step <= self.step for ready in self._ready) >= self._rules.groups_per_step

    def has_run_dry(self, step: int) -> bool:
        return self._filtered[step].total() >= self._rules.filtered_limit

    def take(self, is_proven: Callable[[str], bool], unproven_share: float) -> list[Ready]:
        """The full batch of the current step, oldest groups first.

        Unproven keys get more than their share of it only if no proven key's group is waiting.
        """
        size = self._rules.groups_per_step
        usable = sorted((r for r in self._ready if r.step <= self.step), key=lambda r: r.step)
        unproven = [ready for ready in usable if not is_proven(ready.key)]
        beyond = set(map(id, unproven[math.ceil(unproven_share * size) :]))
        batch = sorted(usable, key=lambda ready: id(ready) in beyond)[:size]
        taken = set(map(id, batch))
        rest = [ready for ready in self._ready if id(ready) not in taken]
        self.step += 1
        for past in [step for step in self._filtered if step < self.step]:
            del self._filtered[past]
        self._ready = [ready for ready in rest if not self.is_stale(ready.step)]
        return batch

    def shortfall(self, newest_policy: int, pending: Iterable[int]) -> dict[int, int]:
        """The groups that each step lacks, for the steps whose policy is out.

        `pending` has the step of each group with signal that still awaits its verdict.
        """
        supply = sorted([*(ready.step for ready in self._ready), *pending])
        lacking = {}
        for step in range(self.step, min(self._steps, newest_policy + self._rules.async_level + 1)):
            supply = [made for made in supply if made > step or self._may_train(made, step)]
            usable = min(self._rules.groups_per_step, sum(made <= step for made in supply))
            del supply[:usable]
            if usable < self._rules.groups_per_step:
                lacking[step] = self._rules.groups_per_step - usable
        return lacking

    def _may_train(self, made_for: int, step: int) -> bool:
        return step - self.policy_for(made_for) <= self._rules.max_staleness


class Slots:
    """For each step, how many slots every key may fill, and how many each has filled."""

    def __init__(self) -> None:
        self.allowed: Counter[int] = Counter()
        #: By step and key, the counts that the ledger has yet to write.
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
