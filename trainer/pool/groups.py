"""The submissions that the trainer is not done with, for the database to keep. No I/O."""

from dataclasses import dataclass, field

from node.protocol.envelope import Signed
from node.protocol.pool import Invite, Submission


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
    """A submission with groups that await a verdict or a batch.

    `seconds` is how long its worker took over each group. `doubt` is why one was dropped.
    """

    record: Signed[Submission]
    invite: Invite
    parquet: bytes
    seconds: float = 0.0
    doubt: str = ""
    #: By slot: None while a group awaits its verdict, and then the validator that accepted it.
    kept: dict[int, str | None] = field(default_factory=dict)
    #: False if the trainer has gone back behind its policy. It can then only earn credit.
    may_train: bool = True
    #: By slot, those that a certified validator sent with its verdict.
    logprobs: dict[int, bytes] = field(default_factory=dict)
    #: By slot, where the owner grades: each part of each reward, and what the functions logged.
    metrics: dict[int, list[tuple[str, float]]] = field(default_factory=dict)
    #: There too: each function's rewards.
    parts: dict[int, dict[str, list[float | None]]] = field(default_factory=dict)

    #: Its worker's when it came, so that no change of setup escapes a verdict. None is the present.
    setup: str | None = None
    is_practice: bool = False

    @property
    def awaits_verdict(self) -> bool:
        return None in self.kept.values()


class Journal:
    def __init__(self) -> None:
        #: Those that the database has yet to write, or to delete if nothing of them is kept.
        self.edited: dict[str, PendingSubmission] = {}

    def keep(self, submission: PendingSubmission, slot: int, validator: str | None) -> None:
        submission.kept[slot] = validator
        self.edited[submission.record.digest] = submission

    def forget(self, submission: PendingSubmission, slot: int) -> None:
        del submission.kept[slot]
        self.edited[submission.record.digest] = submission
