"""The simulator's own account of what became of every group, to hold the trainer's against."""

from dataclasses import dataclass, field

from node.proof.rollouts import Group
from sim.virtual.groups import PlannedGroup

#: A group by its worker's key, its step and its slot.
GroupPlace = tuple[str, int, int]


@dataclass
class Oracle:
    #: Every group that was begun, sent or not.
    generated: list[PlannedGroup] = field(default_factory=list)
    #: By digest, the groups of each submission.
    submitted: dict[str, list[Group]] = field(default_factory=dict)
    #: Those for which their worker has a receipt that says that they were taken in.
    taken_in: set[GroupPlace] = field(default_factory=set)
    #: Those that the trainer has credited, once for each time that it did.
    credited: list[tuple[GroupPlace, Group]] = field(default_factory=list)
    #: Those that a validator doubted or failed on, or that the trainer dropped, with a reason.
    excused: set[GroupPlace] = field(default_factory=set)
    #: By step, the batches that are in the final weights.
    batches: dict[int, list[Group]] = field(default_factory=dict)

    @property
    def wasted(self) -> float:
        """The share of generated tokens that neither trained nor were accepted and filtered."""
        used = {id(group) for batch in self.batches.values() for group in batch}
        used |= {id(group) for _, group in self.credited if not group.has_signal}
        lost = sum(group.token_count for group in self.generated if id(group) not in used)
        return lost / max(1, sum(group.token_count for group in self.generated))
