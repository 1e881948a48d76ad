"""Calls users' reward functions as TRL does. `Functions` runs in a child."""

import asyncio
import inspect
import json
import sys
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from node.errors import UserError
from node.protocol.episodes import Outcome
from node.protocol.tasks import ConformanceSuite
from node.rewards.imports import digests_of, imports_of, local_modules
from node.rewards.plugins import Plugin, explain, read_code
from node.rewards.scores import RewardFailed, as_scores

#: For one group, on a volunteer's machine.
PLUGIN_SECONDS = 120.0


class NeedsTokens(UserError):
    """A reward function read `completion_ids`, where there is only text."""


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that mean something in a run."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class PlayedEpisode:
    """An episode: the `messages` that follow its prompt, and what its environment made of it."""

    messages: list[dict[str, Any]]
    outcome: Outcome


@dataclass(frozen=True)
class RewardCall:
    """One group. `row` is its task's columns as JSON."""

    row: str
    texts: Sequence[str]
    tokens: Sequence[Sequence[int]]
    state: TrainerState
    episodes: Sequence[PlayedEpisode] = ()


@dataclass
class RewardResult:
    """`rewards` are by function. The others are what they gave to `log_metric` and `log_extra`."""

    rewards: dict[str, list[float | None]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[str]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[object]) -> None:
        self.extras[str(column)] = [str(each) for each in values]


class Functions:
    """`files` are those that another process gave, with the code that this one must have too."""

    def __init__(self, plugins: tuple[Plugin, ...], files: Mapping[str, str] | None = None) -> None:
        for path, digest in (files or {}).items():
            if read_code(Path(path))[1] != digest:
                raise UserError(f"{path} has been edited; start again to grade with the new code")
        sys.dont_write_bytecode = True  # Python would miss an edit within the same second.
        self._plugins, self._ours = plugins, {*sys.modules}
        self._functions = {each.name: each.load() for each in plugins}
        # One loop for good, since a client that a module keeps is tied to its first.
        self._loop = asyncio.Runner()

    def imports(self) -> ConformanceSuite:
        return imports_of(self._plugins, self._ours)

    def files(self) -> dict[str, str]:
        """The digest of each local module that the plug-ins import, by its path."""
        return dict(digests_of(local_modules(self._plugins, self._ours)[0]).values())

    def digests(self, modules: Collection[str]) -> dict[str, tuple[str, str]]:
        return digests_of(modules)

    def call(self, call: RewardCall, names: Sequence[str] = ()) -> RewardResult:
        """All the functions, unless `names` are given."""
        reply, results = RewardResult(), {}
        for name in names or self._functions:
            with _blaming(name):
                function = self._functions[name]
                results[name] = function(**_arguments(function, call, reply))
        if waiting := {name: each for name, each in results.items() if inspect.isawaitable(each)}:
            results |= self._loop.run(_together(waiting))
        for name, result in results.items():
            with _blaming(name):
                reply.rewards[name] = as_scores(result, len(call.texts))
        return reply


def _arguments(
    function: Callable[..., Any], call: RewardCall, reply: RewardResult
) -> dict[str, Any]:
    row, count = json.loads(call.row), len(call.texts)
    offered: dict[str, Any] = {name: [value] * count for name, value in row.items()}
    is_chat = not isinstance(row["prompt"], str)
    offered |= {
        "prompts": offered.pop("prompt"),
        "completions": [
            [{"role": "assistant", "content": t}] if is_chat else t for t in call.texts
        ],
        "completion_ids": [*map(list, call.tokens)] if call.tokens else [_NoTokens()] * count,
        "trainer_state": call.state,
        "log_extra": reply.log_extra,
        "log_metric": reply.log_metric,
    }
    if call.episodes:
        shown = (json.loads(each.outcome.attributes or "{}") for each in call.episodes)
        offered["environments"] = [SimpleNamespace(**each) for each in shown]
    if call.episodes and is_chat:
        offered["completions"] = [each.messages for each in call.episodes]
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return offered
    return {name: offered[name] for name in offered if name in parameters}


class _NoTokens:
    """Most functions that name `completion_ids` never read them."""

    def __len__(self, *_: object) -> NoReturn:
        raise NeedsTokens("the reward reads completion_ids; name a tokenizer with --model")

    __iter__ = __getitem__ = __len__


async def _together(waiting: dict[str, Awaitable[Any]]) -> dict[str, Any]:
    async def outcome(name: str) -> Any:
        with _blaming(name):
            return await waiting[name]

    outcomes = await asyncio.gather(*map(outcome, waiting), return_exceptions=True)
    for each in outcomes:
        if isinstance(each, BaseException):
            raise each
    return dict(zip(waiting, outcomes, strict=True))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except NeedsTokens:
        raise
    except (Exception, SystemExit) as error:  # A user's code may raise anything.
        raise RewardFailed(f"{name} failed with {explain(error)}") from None
