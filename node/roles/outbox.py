"""A worker's slots, from its taking them until the owner has their groups. No I/O."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from node.bounded import keep_newest
from node.errors import Refused
from node.protocol.pool import MAX_FILES_SIZE, MAX_SUBMISSION_GROUPS, Receipt, Submission
from node.protocol.run import OpenStep, Policy, Sampling
from node.protocol.tasks import Assignment, largest_group

if TYPE_CHECKING:
    from node.proof.rollouts import Group

#: A finished group waits this long for the rest of its lease, so that quick ones travel together.
LINGER_SECONDS = 2.0
# A worker generates no further ahead of its line than this many leases.
_MAX_UNSENT = 2
_REMEMBERED_STEPS = 64
# These refusals mean "later". After any other, the same submission would only be refused again.
_PASSING = ("busy", "not-invited")


@dataclass(eq=False)
class HeldLease:
    """Slots that were taken together, less those that the owner has had since.

    `rewards` are those of the invite that its assignments were drawn with.
    """

    step: int
    policy: Policy
    slots: range
    is_practice: bool = False
    is_trusted: bool = False
    rewards: tuple[str, ...] = ()
    assignments: Mapping[int, Assignment] = field(default_factory=dict)
    begun: set[int] = field(default_factory=set)
    groups: dict[int, "Group"] = field(default_factory=dict)

    @property
    def unfinished(self) -> int:
        return len(self.slots) - len(self.groups)

    @property
    def in_order(self) -> range:
        """The owner takes slots only in order, so these are the finished ones that can be sent."""
        return self.slots[: len([*itertools.takewhile(self.groups.__contains__, self.slots)])]

    def submission(self, groups: int, parquet: str) -> Submission:
        return Submission(
            self.step, self.policy.manifest, self.slots.start, groups, parquet, self.rewards
        )


class Outbox:
    """A worker's leases in the order in which it took them, with the groups that are done."""

    def __init__(self, sampling: Sampling) -> None:
        #: For each step, the slots that have been generated or are in hand.
        self.taken: dict[int, int] = {}
        #: How often slots were lost. Those asked for before a loss might follow a gap.
        self.losses = 0
        #: The groups that keep the engine busy, by its own account.
        self.capacity = 1
        self._sampling = sampling
        self._leases: list[HeldLease] = []
        # The most groups that the engine is given, which is lowered each time that it dies.
        self._ceiling = 2 * MAX_SUBMISSION_GROUPS

    @property
    def at_once(self) -> int:
        return min(self.capacity, self._ceiling, MAX_SUBMISSION_GROUPS)

    @property
    def has_room(self) -> bool:
        """Whether its line and the owner keep up with it."""
        unsent = itertools.takewhile(lambda lease: not lease.unfinished, self._leases)
        return len([*unsent]) < _MAX_UNSENT

    @property
    def runs_low(self) -> bool:
        """Whether no group is waiting to take the place of the next that ends."""
        return sum(lease.unfinished for lease in self._leases) <= self.at_once

    def lease(self, open_step: OpenStep, slots: range) -> HeldLease:
        return HeldLease(open_step.step, open_step.policy, slots[: self.at_once])

    def take(self, lease: HeldLease) -> None:
        self._leases.append(lease)
        self._count_to(lease.step, lease.slots.stop)

    @property
    def policies(self) -> list[Policy]:
        """Those that its unfinished groups need, in the order in which they will."""
        return [*dict.fromkeys(lease.policy for lease in self._leases if lease.unfinished)]

    def next_policy(self, open_steps: Iterable[OpenStep]) -> Policy | None:
        """The one to build while the engine works: that of later slots, which it has or may get."""
        own = self.policies
        if not own:
            return None
        newer = (each.policy for each in open_steps if each.policy.step > own[0].step)
        return next(itertools.chain(own[1:], newer), None)

    @property
    def under_way(self) -> int:
        """The groups that the engine has been given, and that are still wanted."""
        return sum(len(lease.begun) for lease in self._leases)

    def begin(self, policy: Policy) -> list[tuple[HeldLease, list[int]]]:
        """The slots to give an engine that has this policy. None overtakes those of another."""
        room = self._ceiling - self.under_way
        entering = []
        for lease in filter(lambda lease: lease.unfinished, self._leases):
            if lease.policy != policy:
                break
            waiting = [n for n in lease.slots if n not in lease.begun and n not in lease.groups]
            if slots := waiting[:room]:
                lease.begun.update(slots)
                entering.append((lease, slots))
                room -= len(slots)
        return entering

    def finish(self, lease: HeldLease, slot: int, group: "Group") -> None:
        lease.begun.remove(slot)
        lease.groups[slot] = group

    def shrink(self) -> None:
        """Give the engine less from now on. It has died, most often for lack of memory."""
        if under_way := self.under_way:
            self._ceiling = max(1, min(under_way, self.at_once) // 2)

    def give_up(self) -> None:
        """Let go of every unfinished slot, and of those that could only be sent after one."""
        cut: set[int] = set()
        for lease in self._leases:
            kept = range(0) if lease.step in cut else lease.in_order
            if kept != lease.slots and lease.step not in cut:
                cut.add(lease.step)
                self._count_to(lease.step, lease.slots.start + len(kept))
            lease.slots, lease.groups = kept, {slot: lease.groups[slot] for slot in kept}
            lease.begun.clear()
        self._leases = [lease for lease in self._leases if lease.slots]
        if cut:
            self.losses += 1

    @property
    def sendable(self) -> HeldLease | None:
        """The lease whose groups must arrive next, if the first of them is finished."""
        first = self._leases[0] if self._leases else None
        return first if first and first.slots.start in first.groups else None

    @property
    def is_urgent(self) -> bool:
        """Whether nothing is to be gained by lingering."""
        return not (self._leases and self._leases[0].unfinished)

    def next_file(self, lease: HeldLease) -> Sequence["Group"]:
        groups = [lease.groups[slot] for slot in lease.in_order]
        largest = largest_group(self._sampling, max(len(group.prompt) for group in groups))
        return groups[: max(1, MAX_FILES_SIZE // largest)]

    def answered(self, submission: Submission, answer: Receipt | Refused) -> bool:
        """The last word on the `sendable` lease's submission. Returns whether it was taken."""
        if isinstance(answer, Receipt) and answer.outcome not in ("stale", "duplicate"):
            lease = self._leases[0]
            lease.slots = lease.slots[submission.groups :]
            lease.groups = {n: group for n, group in lease.groups.items() if n in lease.slots}
            self._leases = [lease for lease in self._leases if lease.slots]
            return True
        # The owner's count of the step's slots is the one that holds, so start again from there.
        self._leases = [lease for lease in self._leases if lease.step != submission.step]
        self.taken.pop(submission.step, None)
        self.losses += 1
        return False

    def _count_to(self, step: int, slots: int) -> None:
        self.taken.pop(step, None)
        self.taken[step] = slots
        keep_newest(self.taken, _REMEMBERED_STEPS)


def is_passing(answer: Receipt | Refused) -> bool:
    """Whether the same submission is to be sent again later."""
    return isinstance(answer, Refused) and answer.reason in _PASSING
