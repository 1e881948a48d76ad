"""Users' own reward functions and task generators. A run only names them; it never carries code.

One is found under an entry point of an installed package, or given as `--plugin FILE.py:FUNCTION`.
"""

import asyncio
import importlib.metadata
import inspect
import json
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from node.errors import UserError
from node.protocol.fields import digest_of
from node.protocol.run import MAX_REWARD

REWARD_GROUP, TASKS_GROUP = "intellect_node.rewards", "intellect_node.tasks"


@dataclass(frozen=True)
class Plugin:
    """A package's `version` is its own, and a file's the start of its SHA-256."""

    name: str
    version: str
    target: str
    package: str = ""

    @property
    def label(self) -> str:
        """What a run calls it."""
        return f"{self.name}@{self.version}"

    def load(self) -> Callable[..., Any]:
        place, _, name = self.target.rpartition(":")
        try:
            if self.package:
                function = importlib.metadata.EntryPoint(self.name, self.target, "").load()
            else:
                sys.path.append(str(Path(place).parent))
                function = runpy.run_path(place).get(name)
        except Exception as error:  # A user's code may raise anything.
            raise UserError(f"cannot load the plug-in {self.target}: {error!r}") from error
        if not callable(function):
            raise UserError(f"{place} has no function {name!r}")
        return function  # type: ignore[no-any-return]


def find_plugins(group: str, given: Sequence[str]) -> dict[str, Plugin]:
    """By name. Nothing is imported."""
    plugins = [
        Plugin(each.name, each.dist.version, each.value, each.dist.name)
        for each in importlib.metadata.entry_points(group=group)
        if each.dist
    ]
    for text in given:
        place, _, name = text.rpartition(":")
        if not (name.isidentifier() and len(name) <= 48 and place.endswith(".py")):
            raise UserError(f"--plugin takes FILE.py:FUNCTION, not {text!r}")
        path = Path(place).expanduser().absolute()
        try:
            # The same file has other line ends after a checkout on Windows.
            version = digest_of(path.read_bytes().replace(b"\r\n", b"\n"))[:12]
        except OSError as error:
            raise UserError(f"cannot read the plug-in {path}: {error.strerror}") from error
        plugins.append(Plugin(name, version, f"{path}:{name}"))
    return {each.name: each for each in plugins if len(each.label) <= 64}


def how_to_get(label: str, package: str) -> str:
    name, _, version = label.partition("@")
    if re.fullmatch(r"[\w.-]+", package):
        return f"install {package}=={version}, if you trust it"
    return f"get its file from the run's owner (SHA-256 {version}...) and pass --plugin FILE:{name}"


class PluginReward:
    """Calls a function with the signature of TRL's reward functions. Runs in a child."""

    def __init__(self, plugin: Plugin) -> None:
        self._name, self._function = plugin.name, plugin.load()

    def grade(self, texts: list[str], tokens: list[list[int]], answer: str) -> list[float]:
        """`answer` is the task's row as JSON."""
        columns = {name: [value] * len(texts) for name, value in json.loads(answer).items()}
        prompts = columns.pop("prompt")
        chat = not isinstance(prompts[0], str)
        completions = [[{"role": "assistant", "content": text}] if chat else text for text in texts]
        offered = columns | {"prompts": prompts, "completions": completions}
        offered |= {"completion_ids": tokens}
        parameters = inspect.signature(self._function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            offered = {name: offered[name] for name in offered if name in parameters}
        wants = {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore}
        result = self._function(**offered, **{k: v for k, v in wants.items() if k in parameters})
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        rewards = [0.0 if each is None else float(each) for each in result]
        if len(rewards) != len(texts) or not all(abs(each) <= MAX_REWARD for each in rewards):
            raise ValueError(
                f"{self._name} must give each completion a number within {MAX_REWARD:g} of 0"
            )
        return rewards


def _ignore(*_: object) -> None:
    pass
