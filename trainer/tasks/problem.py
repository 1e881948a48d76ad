"""A task while it is still text."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from node.protocol.episodes import Episode
from node.protocol.run import is_plugin
from node.rewards.inputs import GradingSpec


class ChatMessage(NamedTuple):
    """A message. `more` has its other keys, such as `tool_calls`, as JSON."""

    role: str
    content: str
    more: str = "{}"

    def as_message(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **json.loads(self.more)}


Turns = tuple[ChatMessage, ...]
_USER = ChatMessage("user", "")


@dataclass(frozen=True)
class Problem:
    """A task as text.

    With `chat`, the question is the last turn, after `history`. `opening` begins the reply.
    """

    question: str
    answer: str
    grader: str
    opening: str = ""
    chat: bool = True
    history: Turns = ()
    #: The source's own solution, which should score 1.
    gold: str | None = None
    #: The question's turn, without its content.
    asker: ChatMessage = _USER
    #: For the chat template, as JSON.
    options: str = "{}"
    #: A built-in task, which leaves out all that the model can do without.
    is_terse: bool = False
    #: Whether its grader was chosen by the row's columns, and not named by the owner.
    is_guessed: bool = False
    #: Where its row is, for messages.
    place: str = ""
    #: The row as JSON, if a reward function is to get it.
    columns: str = ""
    #: If it has an environment: how it is run, and the schemas of the tools as JSON.
    episode: Episode | None = None
    tools: str = "[]"
    #: Whether its environment may answer in words, and not only with the results of tools.
    is_spoken_to: bool = False

    def grading_spec(self, source: int = 0) -> GradingSpec:
        """What the owner keeps in order to grade it. `source` is its number in the config."""
        if is_plugin(self.grader):  # An edit renames a plug-in, so that name is not kept.
            return GradingSpec(source, "", "", self.columns, self.place)
        return GradingSpec(source, self.grader, self.answer, self.columns, self.place)


@dataclass(frozen=True)
class ProblemSet:
    """The problems of one source, which may be a stream, and how they are sampled by default.

    With `digits_only`, any other token ends a completion.
    """

    problems: Iterable[Problem]
    max_tokens: int = 1024
    digits_only: bool = False
    ignore_eos: bool = False
    has_episodes: bool = False
