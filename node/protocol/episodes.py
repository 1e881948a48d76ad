"""What a task says of its episodes, and what an episode came to."""

from typing import Annotated

from msgspec import Meta

from node.protocol.chat import CallFormat, Frame, Tool
from node.protocol.fields import Count, Fields, KiB, Name, TokenId

#: The built-in tool. Its version is that of Python, whose messages are in its observations.
PYTHON = "python"
#: An environment of one of these is named `library:id`.
LIBRARIES = ("reasoning-gym", "textarena", "verifiers")
MAX_TURNS = 1024
MAX_TIMEOUT = 3600.0
MAX_ATTRIBUTES = 8 * KiB
#: It rises when an episode's tokens would differ, so that no stored run goes on by other rules.
EPISODE_VERSION = 2


def library_of(name: str) -> str | None:
    library, _, inner = name.partition(":")
    return library if inner and library in LIBRARIES else None


def runs_code(name: str) -> bool:
    """Whether the environment of this name or label runs what the model writes, in the sandbox."""
    return name.partition("@")[0] == PYTHON or library_of(name) == "reasoning-gym"


class Episode(Fields, frozen=True):
    """How a task's episodes are run. `environment` is a label, and `options` and `row` are JSON.

    `first_turn` frames what the environment adds to the question, `user_turn` what it says later,
    and `tool_turn` what its tools return. `opening` is the text that begins each reply.
    """

    environment: Name
    options: str = "{}"
    row: str = "{}"
    #: For each call of the environment.
    timeout: Annotated[float, Meta(gt=0, le=MAX_TIMEOUT)] = 120.0
    #: A built-in grader of the last reply, whose reward adds to the environment's; or `owner`.
    grader: Name = ""
    #: Those that the tokenizer puts before the text of the first turn, such as a BOS.
    first_tokens: Annotated[tuple[TokenId, ...], Meta(max_length=16)] = ()
    first_turn: Frame = Frame()
    user_turn: Frame = Frame()
    tool_turn: Frame = Frame()
    #: Only if there are `tools`.
    call_format: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    opening: str = ""


class Outcome(Fields, frozen=True):
    """What an episode came to. `reward` is the environment's own, and None if it gave no score.

    An environment that never gives one has 0 there, and shows its `attributes` as JSON.
    """

    reward: float | None = 0.0
    tool_calls: Count = 0
    tool_errors: Count = 0
    #: Whether a limit ended it, and not the environment or the model.
    is_truncated: bool = False
    attributes: Annotated[str, Meta(max_length=MAX_ATTRIBUTES)] = ""


class EpisodeCase(Fields, frozen=True):
    """A conformance case: made-up replies, and a line for each thing that the env then gave."""

    episode: Episode
    seed: Count
    replies: Annotated[tuple[str, ...], Meta(max_length=16)]
    lines: Annotated[tuple[str, ...], Meta(max_length=18)] = ()
