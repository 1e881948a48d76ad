"""Which groups make up each step's batch. No I/O.

Step s trains policy s into policy s + 1, on groups generated with policy s - `async_level`.
Groups beyond a full batch, and late ones, move on to later steps until they are too stale.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean

from node.proof.rollouts import Group
from node.protocol.pool import Invite
from trainer.config import TrainingConfig


@dataclass(frozen=True)
class AcceptedGroup:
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
        #: The share of groups with signal, as a moving average over about two batches.
        self.signal_share = 1.0
        self._rules = rules
        self._steps = steps
        self._accepted: list[AcceptedGroup] = []
        # By step and key, the groups with no signal: those that were checked, and the others.
        self._filtered: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._unchecked: defaultdict[int, Counter[str]] = defaultdict(Counter)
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
        """Take in an accepted group. `validator` is empty if nobody has checked it."""
        self.seen.append((fmean(group.rewards), group.has_signal))
        weight = 1 / (2 * self._rules.groups_per_step + 1)
        self.signal_share += weight * (self.wants(group) - self.signal_share)
        if not self.wants(group):
            (self._filtered if validator else self._unchecked)[step][invite.key] += 1
        elif not self.is_stale(step):
            self._accepted.append(AcceptedGroup(invite, validator, step, group))

    def discard(self, key: str) -> None:
        """A slashed key's groups neither train, nor count towards ending the run."""
        for by_key in (*self._filtered.values(), *self._unchecked.values()):
            del by_key[key]
        self._accepted = [
            accepted for accepted in self._accepted if key not in (accepted.key, accepted.validator)
        ]

    @property
    def is_full(self) -> bool:
        return (
            sum(accepted.step <= self.step for accepted in self._accepted)
            >= self._rules.groups_per_step
        )

    def seems_dry(self, step: int) -> bool:
        """By the workers' word, which is enough to have every further group checked."""
        claimed = self._filtered[step].total() + self._unchecked[step].total()
        return claimed >= self._rules.filtered_limit

    def has_run_dry(self, step: int) -> bool:
        """This ends the run, so only checked groups count."""
        return self._filtered[step].total() >= self._rules.filtered_limit

    def take(self, is_proven: Callable[[str], bool], unproven_share: float) -> list[AcceptedGroup]:
        """The full batch of the current step, oldest groups first.

        Unproven keys get more than their share of it only if no proven key's group is waiting.
        """
        size = self._rules.groups_per_step
        usable = sorted((r for r in self._accepted if r.step <= self.step), key=lambda r: r.step)
        unproven = [accepted for accepted in usable if not is_proven(accepted.key)]
        beyond = set(map(id, unproven[math.ceil(unproven_share * size) :]))
        batch = sorted(usable, key=lambda accepted: id(accepted) in beyond)[:size]
        taken = set(map(id, batch))
        rest = [accepted for accepted in self._accepted if id(accepted) not in taken]
        self.step += 1
        for counts in (self._filtered, self._unchecked):
            for past in [step for step in counts if step < self.step]:
                del counts[past]
        self._accepted = [accepted for accepted in rest if not self.is_stale(accepted.step)]
        return batch

    def shortfall(self, newest_policy: int, pending: Iterable[int]) -> dict[int, int]:
        """The groups that each step lacks, for the steps whose policy is out.

        `pending` has the step of each group with signal that still awaits its verdict.
        """
        supply = sorted([*(accepted.step for accepted in self._accepted), *pending])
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
