"""What every kind of environment does, in text."""

import asyncio
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from node.environments.replies import ModelReply
from node.rewards.plugins import Plugin

Row = dict[str, Any]
# With no source, only the seeds tell tasks apart. These are enough to hold out the usual hundred.
_EMPTY_ROWS = 500


class EnvFailed(Exception):
    """An env hung, crashed, raised or gave too much. That costs the group, and nothing else."""


class EnvResponse(NamedTuple):
    """What the environment says, or with `are_results`, a text for each tool call."""

    texts: tuple[str, ...]
    are_results: bool = False
    errors: int = 0


class EnvTraits(NamedTuple):
    """What an `EnvFactory` says of itself, for another process."""

    tools: list[Row]
    has_reward: bool
    speaks: bool
    needs_own_rows: bool
    instructions: str | None
    columns: frozenset[str] | None
    runs_only_here: bool


class Env(ABC):
    """The environment of one episode."""

    @abstractmethod
    def begin(self, seed: int, row: Row) -> str:
        """Returns what is to be added to the prompt."""

    @abstractmethod
    def answer(self, reply: ModelReply) -> EnvResponse | None:
        """None ends the episode."""

    @abstractmethod
    def reward(self) -> float | None:
        """Once, whether the environment or a limit ended the episode. None is no score."""

    def attributes(self) -> Row:
        """For the owner's reward functions."""
        return {}


class EnvFactory(ABC):
    """A loaded environment, which makes an `Env` for each episode."""

    has_reward = True
    #: Whether it may answer a reply in words, and not only with the results of tools.
    speaks = True
    #: Whether it takes only its own rows.
    needs_own_rows = False
    #: The system prompt, unless the owner gives one.
    instructions: str | None = None
    #: Those of a row that it reads, if not all.
    columns: frozenset[str] | None = None
    #: Whether no other machine can have it. It then need not be repeatable.
    runs_only_here = False

    @abstractmethod
    def new_env(self) -> Env: ...

    def code(self) -> Sequence[Plugin]:
        """What is not pinned by the version in its label."""
        return ()

    def tools(self) -> list[Row]:
        """JSON schemas, as chat templates take them."""
        return []

    def rows(self, seed: int) -> Iterable[Row]:
        """For a run that names no source."""
        return [{"prompt": "", "index": number} for number in range(_EMPTY_ROWS)]

    def after_fork(self) -> None:  # noqa: B027 (most have nothing to do)
        """In the process of one group, before its envs are made."""


def awaited(result: Any) -> Any:
    """The result of a method that may be async."""
    return _runner().run(_awaiting(result)) if inspect.isawaitable(result) else result


def forbid_network() -> None:
    """Refuse connections for the rest of this process. This stops a library, and is no sandbox."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        is_dialling = event == "socket.connect" and isinstance(arguments[1], tuple)
        if is_dialling or event == "socket.getaddrinfo":
            raise PermissionError("this environment needs the network, which it may not use")

    sys.addaudithook(refuse)


async def _awaiting(result: Any) -> Any:
    return await result


@cache
def _runner() -> asyncio.Runner:
    """One loop for good, since a client that a module keeps is tied to its first."""
    return asyncio.Runner()
