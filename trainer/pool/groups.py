"""The state of each group that the owner has received, and the moves between the states. No I/O.

    RECEIVED ─▶ UNGRADED ─▶ OFFERED, QUEUED ◀─▶ CHECKING ─▶ ACCEPTED ─▶ WAITING ─▶ BATCHED
                                    │                          │           │
                                    ▼                          ▼           ▼
                                 DROPPED                          UNUSED

A group skips the states that it has no need of. Only `GroupStates.move` changes one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.findings import Check
from node.protocol.pool import Invite, Submission


class GroupState(Enum):
    #: Its submission has just arrived, or has been read back after a restart.
    RECEIVED = auto()
    #: It waits for the owner's reward functions.
    UNGRADED = auto()
    #: It waits for a validator, and an uncertified one may take it.
    OFFERED = auto()
    #: It waits for a certified validator.
    QUEUED = auto()
    #: A validator has it.
    CHECKING = auto()
    #: Its worker has just been credited. A group is in this state at most once.
    ACCEPTED = auto()
    #: It waits for a batch.
    WAITING = auto()
    #: A batch has taken it.
    BATCHED = auto()
    #: It has earned its credit, but has no signal or has grown too old.
    UNUSED = auto()
    #: It earns nothing.
    DROPPED = auto()


_S = GroupState
_SORTED = {_S.OFFERED, _S.QUEUED, _S.ACCEPTED, _S.DROPPED}
# After a restart, a group that had been accepted goes on without being credited again.
_TAKEN_BACK = {_S.WAITING, _S.UNUSED}
_MOVES: dict[GroupState, set[GroupState]] = {
    _S.RECEIVED: {_S.UNGRADED, *_SORTED, *_TAKEN_BACK},
    _S.UNGRADED: {*_SORTED, *_TAKEN_BACK},
    _S.OFFERED: {_S.CHECKING, _S.DROPPED},
    # A certified validator's verdict counts even after the group was taken from it.
    _S.QUEUED: {_S.CHECKING, _S.ACCEPTED, _S.DROPPED},
    # A group that is overdue passes straight to another validator.
    _S.CHECKING: {_S.CHECKING, _S.QUEUED, _S.ACCEPTED, _S.DROPPED},
    _S.ACCEPTED: {_S.WAITING, _S.UNUSED},
    _S.WAITING: {_S.BATCHED, _S.UNUSED},
}
# The database does not tell these apart: a restart sorts such groups anew.
_AWAITING_VERDICT = {_S.OFFERED, _S.QUEUED, _S.CHECKING}


@dataclass(frozen=True)
class Grading:
    """What the owner's reward functions made of one group."""

    #: To train on. There are none if no completion got a score.
    rewards: tuple[float, ...]
    #: Each function's own rewards. There are none if the grading failed.
    parts: dict[str, list[float | None]]
    #: Values for the step's metrics, each after its name.
    metrics: list[tuple[str, float]]


FAILED_GRADING = Grading((), {}, [("reward_failures", 1.0)])


@dataclass(eq=False)
class PendingSubmission:
    """A submission with groups that the owner is not done with. Its tables go by slot."""

    record: Signed[Submission]
    invite: Invite
    parquet: bytes
    #: How long its worker took over each group.
    seconds: float = 0.0
    #: Its worker's when it came, so that no change of setup escapes a verdict. None is the present.
    setup: str | None = None
    is_practice: bool = False
    #: False if the trainer has gone back behind its policy. It can then only earn credit.
    may_train: bool = True
    #: Why one of its groups was dropped, in words, and under which check.
    doubt: str = ""
    doubted_check: Check = Check.NONE
    #: A group that has reached a final state is no longer here.
    states: dict[int, GroupState] = field(default_factory=dict)
    #: The validator's key, or the empty string for a group that was accepted with no check.
    accepted_by: dict[int, str] = field(default_factory=dict)
    #: Those that a certified validator sent with its verdict.
    logprobs: dict[int, bytes] = field(default_factory=dict)
    #: Only where the owner grades.
    gradings: dict[int, Grading] = field(default_factory=dict)

    @property
    def author(self) -> str:
        return self.record.signer

    @property
    def step(self) -> int:
        """The step that its groups were made for."""
        return self.record.body.step

    @property
    def manifest(self) -> str:
        return self.record.body.manifest

    @property
    def awaits_verdict(self) -> bool:
        return any(slot not in self.accepted_by for slot in self.states)


class GroupStates:
    """Moves groups from state to state, and remembers what the database has yet to write."""

    def __init__(self) -> None:
        #: By digest. One with no group left is to be deleted.
        self.edited: dict[str, PendingSubmission] = {}
        #: Hears of each move, once it is made.
        self.on_move: Callable[[PendingSubmission, Group, GroupState], None] = lambda *_: None

    def move(self, submission: PendingSubmission, groups: Iterable[Group], to: GroupState) -> None:
        for group in groups:
            state = submission.states[group.slot]
            if to not in _MOVES[state]:
                raise RuntimeError(f"a group cannot go from {state.name} to {to.name}")
            if to in _MOVES:
                submission.states[group.slot] = to
            else:
                del submission.states[group.slot]
            if state not in _AWAITING_VERDICT or to not in _AWAITING_VERDICT:
                self.edited[submission.record.digest] = submission
            self.on_move(submission, group, to)
