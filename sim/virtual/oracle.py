"""The simulator's own account of what became of every group, to hold the trainer's against."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from node.proof.rollouts import Group
from trainer.pool.groups import GroupState


class Move(NamedTuple):
    """A group's move to a new state, which the trainer has written to its database."""

    author: str
    step: int
    group: Group
    to: GroupState

    @property
    def place(self) -> tuple[str, int, int]:
        return self.author, self.step, self.group.slot


@dataclass
class Oracle:
    #: The tokens of every group that was begun, whether or not it was sent.
    generated_tokens: int = 0
    moves: list[Move] = field(default_factory=list)
    #: By step, the batches that are in the final weights.
    batches: dict[int, list[Group]] = field(default_factory=dict)
    #: By step, when the learner began and ended it, the last time that it did.
    spans: dict[int, tuple[float, float]] = field(default_factory=dict)
    #: The steps with an update whose gradient was not the sum over its samples, each once.
    miscounted: list[int] = field(default_factory=list)
    #: By key, the tokens whose gradient was in an update.
    trained_by: Counter[str] = field(default_factory=Counter)

    def moves_to(self, *states: GroupState) -> list[Move]:
        return [move for move in self.moves if move.to in states]

    @property
    def wasted(self) -> float:
        """The share of generated tokens that neither trained nor were accepted and filtered."""
        used = {id(group): group for batch in self.batches.values() for group in batch}
        credited = (move.group for move in self.moves_to(GroupState.ACCEPTED))
        used |= {id(group): group for group in credited if not group.has_signal}
        lost = self.generated_tokens - sum(group.token_count for group in used.values())
        return lost / max(1, self.generated_tokens)
