"""Which groups make up each step's batch. No I/O.

Step s trains policy s into policy s + 1, on groups generated with policy s - `async_level`.
Groups beyond a full batch, and late ones, move on to later steps until they are too stale.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from node.proof.rollouts import Group
from node.protocol.run import Policy, Sampling
from trainer.config import TrainingConfig
from trainer.pool.group_metrics import GroupMetrics
from trainer.pool.groups import Grading, GroupState, GroupStates, PendingSubmission
from trainer.pool.jobs import PendingGroups


@dataclass(frozen=True, eq=False)
class AcceptedGroup:
    """A group that has earned its credit, and that a batch may take."""

    submission: PendingSubmission
    group: Group

    @property
    def key(self) -> str:
        return self.submission.author

    @property
    def step(self) -> int:
        """The step that it was made for."""
        return self.submission.step

    @property
    def validator(self) -> str:
        """The key that checked it, or the empty string if none did."""
        return self.submission.accepted_by[self.group.slot]

    @property
    def grading(self) -> Grading | None:
        """Only where the owner grades."""
        return self.submission.gradings.get(self.group.slot)


class Batches:
    """Holds accepted groups until a step takes them, and knows what each step still lacks."""

    def __init__(
        self, rules: TrainingConfig, steps: int, states: GroupStates, sampling: Sampling
    ) -> None:
        #: The step whose batch is taken next.
        self.step = 0
        #: The published policies that groups may still be made with, by step.
        self.policies: dict[int, Policy] = {}
        #: The groups in a batch.
        self.size = rules.groups_per_step
        #: The share of groups that a batch can use, and the tokens in a group, as moving averages.
        self.signal_share = 1.0
        self.group_tokens = 0.0
        self.metrics = GroupMetrics()
        self._sampling = sampling
        #: Hears of each graded group that no batch will take, and of the step that counts it.
        self.on_unused: Callable[[AcceptedGroup, int], None] = lambda *_: None
        self._rules = rules
        self._steps = steps
        self._states = states
        self._first_policy = 0
        self._first_step = 0
        self._added = 0
        self._waiting: list[AcceptedGroup] = []
        self._made_for: Counter[int] = Counter()
        # By step and key, the groups with no signal: all, and those that are certain to have none.
        self._filtered: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._confirmed: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def resume(self, policies: Iterable[Policy], first_step: int) -> None:
        """Go on from the newest of these. Nothing is known of the slots before `first_step`."""
        self.policies = {policy.step: policy for policy in policies}
        self.step = self._first_policy = max(self.policies)
        while self._first_policy - 1 in self.policies:
            self._first_policy -= 1
        self._first_step = first_step

    def policy_for(self, step: int) -> int:
        return max(self._first_policy, step - self._rules.async_level)

    def is_policy_for(self, step: int, manifest: str) -> bool:
        policy = self.policies.get(self.policy_for(step))
        return policy is not None and policy.manifest == manifest

    def last_use(self, made_for: int) -> int:
        """The last step whose batch may take a group that was made for this one."""
        return min(self._steps - 1, self.policy_for(made_for) + self._rules.staleness_limit)

    def is_stale(self, step: int) -> bool:
        """Whether groups made for this step are too old for every batch to come."""
        age = max(step, self.step) - self.policy_for(step)
        return step < self._first_step or age > self._rules.staleness_limit

    def wants(self, group: Group) -> bool:
        """The online filter. It goes by task rewards: length penalties nearly always differ."""
        return group.has_signal or (bool(group.rewards) and not self._rules.online_filter)

    def wanted_of(self, pending: PendingGroups) -> float:
        """How many of these a batch will want, if they are accepted."""
        if pending.submission.is_practice or not pending.submission.may_train:
            return 0.0
        if pending.state is GroupState.UNGRADED:
            return len(pending.groups) * self.signal_share
        return pending.with_signal if self._rules.online_filter else len(pending.groups)

    def add(self, accepted: AcceptedGroup, is_confirmed: bool) -> None:
        """Take in a group that has earned its credit, `is_confirmed` by a certified validator."""
        group = accepted.group
        if not accepted.submission.may_train:
            return self._move(accepted, GroupState.UNUSED)
        self._see(accepted)
        if accepted.grading and not accepted.grading.parts:
            # The owner's grading failed, which says nothing of whether the tasks give a signal.
            return self._move(accepted, GroupState.UNUSED)
        # Over about two batches. One group without signal must not make the share 0.
        self._added = min(self._added + 1, 2 * self.size)
        self.signal_share += (self.wants(group) - self.signal_share) / (self._added + 1)
        self.group_tokens += (group.token_count - self.group_tokens) / self._added
        if self.wants(group):
            return self._keep(accepted)
        if group.rewards:
            self.on_unused(accepted, self.step + 1)
        self._filtered[accepted.step][accepted.key] += 1
        if is_confirmed:
            self._confirmed[accepted.step][accepted.key] += 1
        return self._move(accepted, GroupState.UNUSED)

    def take_back(self, accepted: AcceptedGroup) -> None:
        """Take in a group that was waiting for a batch before a restart."""
        if accepted.grading:  # The owner has graded it anew.
            self._see(accepted)
        if accepted.submission.may_train and self.wants(accepted.group):
            self._keep(accepted)
        else:
            self._move(accepted, GroupState.UNUSED)

    def discard(self, key: str) -> None:
        """Forget a slashed key's groups. They neither train, nor count towards ending the run."""
        for by_key in (*self._filtered.values(), *self._confirmed.values()):
            del by_key[key]
        tainted = [each for each in self._waiting if key in (each.key, each.validator)]
        self._remove(tainted, GroupState.UNUSED)

    @property
    def is_full(self) -> bool:
        usable = sum(count for step, count in self._made_for.items() if step <= self.step)
        return usable >= self.size

    def seems_without_signal(self, step: int) -> bool:
        """Whether a step has had too many groups with no signal, by the workers' word."""
        return self._filtered[step].total() >= self._rules.filtered_limit

    def has_no_signal(self, step: int) -> bool:
        """The same by the word of certified validators, which it takes to end the run."""
        return self._confirmed[step].total() >= self._rules.filtered_limit

    def take(self, is_proven: Callable[[str], bool], unproven_share: float) -> list[AcceptedGroup]:
        """The full batch of the current step, oldest groups first.

        Unproven keys get more than their share of it only if no proven key's group is waiting.
        """
        usable = sorted((a for a in self._waiting if a.step <= self.step), key=lambda a: a.step)
        unproven = [accepted for accepted in usable if not is_proven(accepted.key)]
        beyond = set(unproven[math.ceil(unproven_share * self.size) :])
        batch = sorted(usable, key=lambda accepted: accepted in beyond)[: self.size]
        self.step += 1
        for counts in (self._filtered, self._confirmed):
            for past in [step for step in counts if step < self.step]:
                del counts[past]
        self._remove(batch, GroupState.BATCHED)
        stale = [accepted for accepted in self._waiting if self.is_stale(accepted.step)]
        for accepted in stale:
            self.on_unused(accepted, self.step)
        self._remove(stale, GroupState.UNUSED)
        return batch

    def give_up(self) -> None:
        """Report those that wait at the run's end. They stay, as it may be given more steps."""
        for accepted in self._waiting:
            self.on_unused(accepted, self.step)

    @property
    def open_steps(self) -> range:
        """Those to come whose policy is out."""
        beyond = max(self.policies) + self._rules.async_level + 1
        return range(self.step, min(self._steps, beyond))

    def shortfall(self, coming: Mapping[int, Mapping[int, float]]) -> dict[int, float]:
        """The groups that each open step lacks.

        `coming[s][m]` more groups, made for step m, are counted on from the batch of step s on.
        """
        supply = defaultdict[int, float](float, self._made_for)
        lacking = {}
        for step in self.open_steps:
            for made_for, count in coming.get(step, {}).items():
                supply[made_for] += count
            need = float(self.size)
            for made_for in sorted(supply):
                if made_for <= step <= self.last_use(made_for):
                    used = min(need, supply[made_for])
                    supply[made_for] -= used
                    need -= used
            if need >= 0.5:
                lacking[step] = need
        return lacking

    def take_metrics(self, batch: Iterable[AcceptedGroup]) -> dict[str, float]:
        return self.metrics.take((each.group for each in batch), self._sampling)

    def _see(self, accepted: AcceptedGroup) -> None:
        self.metrics.see(
            accepted.group,
            accepted.group.cut_off(self._sampling),
            accepted.grading.metrics if accepted.grading else (),
        )

    def _keep(self, accepted: AcceptedGroup) -> None:
        """Hold a group for a batch, unless none could take it."""
        if self.is_stale(accepted.step):
            self.on_unused(accepted, self.step + 1)
            self._move(accepted, GroupState.UNUSED)
        else:
            self._waiting.append(accepted)
            self._made_for[accepted.step] += 1
            self._move(accepted, GroupState.WAITING)

    def _remove(self, leaving: list[AcceptedGroup], to: GroupState) -> None:
        for accepted in leaving:
            self._move(accepted, to)
        gone = set(leaving)
        self._waiting = [accepted for accepted in self._waiting if accepted not in gone]
        self._made_for = Counter(accepted.step for accepted in self._waiting)

    def _move(self, accepted: AcceptedGroup, to: GroupState) -> None:
        self._states.move(accepted.submission, [accepted.group], to)
