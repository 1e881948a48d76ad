"""Why a run goes as it does, and how far a long task has come, as values to show and to send."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta

from node.protocol.fields import Count, Fields, Name, Sentence
from node.wording import size_in_words, time_in_words

#: A `fine` run goes on, and a `waiting` one will once someone has come or something is loaded.
Level = Literal["fine", "waiting", "alarm"]


class Cause(StrEnum):
    """What stands in a run's way, or else what limits its pace. `docs/train.md` explains each."""

    LOADING = "loading"
    UNMEASURED = "unmeasured"
    PAUSED = "paused"
    TOO_FEW_MEMBERS = "too-few-members"

    NO_WORKER = "no-worker"
    WORKERS_STARTING = "workers-starting"
    WORKERS_DOWNLOADING = "workers-downloading"
    WORKERS_PAUSED = "workers-paused"
    WORKERS_DECLINED = "workers-declined"
    WORKERS_STUCK = "workers-stuck"
    WORKERS_GONE = "workers-gone"

    GENERATION = "generation"
    CHECKING = "checking"
    GRADING = "grading"
    LEARNER = "learner"
    LINE = "line"

    NO_SIGNAL = "no-signal"
    CUT_OFF = "cut-off"
    REWARD_FAILING = "reward-failing"

    DISK_FULL = "disk-full"
    CHILD_CRASHED = "child-crashed"
    LEARNER_CRASHED = "learner-crashed"

    FAILED = "failed"
    STOPPED = "stopped"
    FINISHED = "finished"


class Diagnosis(Fields, frozen=True):
    """A run's cause, the figures behind it and the remedy, with a `command` for that if one helps.

    Names, paths and errors stand only in the fields that `for_members` leaves out.
    """

    cause: Cause
    level: Level
    summary: Sentence
    figures: Annotated[dict[Name, float], Meta(max_length=16)] = {}  # noqa: RUF012 (msgspec copies)
    details: tuple[str, ...] = ()
    remedy: str = ""
    command: str = ""

    def for_members(self) -> "Diagnosis":
        return Diagnosis(self.cause, self.level, self.summary, self.figures)

    def __str__(self) -> str:
        command = f"`{self.command}`" if self.command else ""
        return " ".join(filter(None, (self.summary, *self.details, self.remedy, command)))


class Progress(Fields, frozen=True):
    """How far a download, a load or a step has come. Only the first two count bytes."""

    what: Sentence
    done_bytes: Count = 0
    total_bytes: Count = 0
    seconds_left: Count | None = None

    def __str__(self) -> str:
        text = self.what
        if self.total_bytes:
            text += f": {size_in_words(self.done_bytes)} of {size_in_words(self.total_bytes)}"
        if self.seconds_left is not None:
            text += f", {time_in_words(self.seconds_left)} left"
        return text
