"""What goes into grading: a task's `GradingSpec`, and its completions as a `DecodedGroup`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from node.protocol.chat import THINK, Thinking
from node.protocol.episodes import Outcome
from node.protocol.run import OWNER, is_plugin
from node.protocol.tasks import Task


class GradingSpec(msgspec.Struct, frozen=True):
    """What is needed to grade a task. Where the owner grades, it never leaves the owner's machine.

    It is stored as the `answer` of the owner's own pages, so its fields keep their names and order.
    """

    #: The number of its source in the owner's config. With None, `grader` alone grades it.
    source: int | None
    grader: str
    #: For a built-in grader.
    answer: str
    #: Its row as JSON, for reward functions.
    columns: str = ""
    #: Where its row is, for messages.
    place: str = ""

    @classmethod
    def of_task(cls, task: Task, grader: str) -> "GradingSpec":
        """For a task that has its answer. `grader` is what the run names for its source."""
        grader = grader_of(task, grader)
        if grader == OWNER:
            return msgspec.json.decode(task.answer, type=cls)
        if is_plugin(grader):
            return cls(None, grader, "", columns=task.answer)
        return cls(None, grader, task.answer)

    def as_answer(self) -> str:
        return msgspec.json.encode(self).decode()


def grader_of(task: Task, named: str) -> str:
    """The source of an episode is `named` after its environment, so the episode has the grader."""
    return task.episode.grader if task.episode else named


@dataclass(frozen=True)
class DecodedGroup:
    """The completions of one task, as graders and reward functions read them."""

    #: Of an episode, only the last reply.
    texts: Sequence[str]
    #: Empty where there is only text.
    tokens: Sequence[Sequence[int]] = ()
    #: What the prompt has already written of each reply.
    opening: str = ""
    marks: Thinking = THINK
    #: Of episodes, what each came to.
    outcomes: Sequence[Outcome] = ()
    #: Of episodes, all that follows the prompt. Only reward functions read it.
    messages: Sequence[list[dict[str, Any]]] = ()
