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
from node.protocol.tasks import ConformanceSuite
from node.rewards.imports import digests_of, imports_of, local_modules
from node.rewards.inputs import DecodedGroup
from node.rewards.plugins import Plugin, explain, read_code
from node.rewards.scores import RewardFailed, as_scores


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
class RewardCall:
    """The arguments of a reward function for one group. `row` is its task's columns as JSON."""

    row: str
    group: DecodedGroup
    state: TrainerState


@dataclass
class RewardResult:
    """The scores of a group by function, and what those gave to `log_metric` and `log_extra`."""

    parts: dict[str, list[float | None]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[str]] = field(default_factory=dict)

    def parts_of(self, sample: int) -> dict[str, float | None]:
        return {name: part[sample] for name, part in self.parts.items()}

    def extras_of(self, sample: int) -> dict[str, str]:
        return {name: each[sample] for name, each in self.extras.items() if sample < len(each)}

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[object]) -> None:
        self.extras[str(column)] = [str(each) for each in values]


class Functions:
    """Users' reward functions, loaded in this process.

    `files` are those that another process gave, with the code that this one must have too.
    """

    def __init__(self, plugins: tuple[Plugin, ...], files: Mapping[str, str] | None = None) -> None:
        for path, digest in (files or {}).items():
            if read_code(Path(path))[1] != digest:
                raise UserError(f"{path} has been edited; start again to grade with the new code")
        sys.dont_write_bytecode = True  # Python would miss an edit within the same second.
        self._plugins = plugins
        self._ours = set(sys.modules)
        self._functions = {each.name: each.load() for each in plugins}
        # One loop for good, since a client that a module keeps is tied to its first.
        self._loop = asyncio.Runner()

    def imports(self) -> ConformanceSuite:
        return imports_of(self._plugins, self._ours)

    def files(self) -> dict[str, str]:
        """The digest of each local module that the plug-ins import, by its path."""
        modules, _ = local_modules(self._plugins, self._ours)
        return dict(digests_of(modules).values())

    def digests(self, modules: Collection[str]) -> dict[str, tuple[str, str]]:
        return digests_of(modules)

    def call(self, call: RewardCall, names: Sequence[str]) -> RewardResult:
        """Call the functions of these names. Those that are async run side by side."""
        result = RewardResult()
        returned = {}
        for name in names:
            with _blaming(name):
                function = self._functions[name]
                returned[name] = function(**_arguments(function, call, result))
        if waiting := {name: each for name, each in returned.items() if inspect.isawaitable(each)}:
            returned |= self._loop.run(_together(waiting))
        for name, value in returned.items():
            with _blaming(name):
                result.parts[name] = as_scores(value, len(call.group.texts))
        return result


def _arguments(
    function: Callable[..., Any], call: RewardCall, result: RewardResult
) -> dict[str, Any]:
    row = json.loads(call.row)
    group = call.group
    count = len(group.texts)
    offered: dict[str, Any] = {name: [value] * count for name, value in row.items()}
    offered |= {
        "prompts": offered.pop("prompt"),
        "completions": _completions(group, is_chat=not isinstance(row["prompt"], str)),
        "completion_ids": [*map(list, group.tokens)] if group.tokens else [_NoTokens()] * count,
        "trainer_state": call.state,
        "log_extra": result.log_extra,
        "log_metric": result.log_metric,
    }
    if group.outcomes:
        shown = (json.loads(each.attributes or "{}") for each in group.outcomes)
        offered["environments"] = [SimpleNamespace(**each) for each in shown]
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return offered
    return {name: offered[name] for name in offered if name in parameters}


def _completions(group: DecodedGroup, is_chat: bool) -> list[Any]:
    if not is_chat:
        return list(group.texts)
    return list(group.messages) or [[{"role": "assistant", "content": t}] for t in group.texts]


class _NoTokens:
    """Stands for tokens that are not there. Most functions that name them never read them."""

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
