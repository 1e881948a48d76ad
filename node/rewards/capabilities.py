"""Which graders and environments a node has, as its own command line decides."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from node.errors import UserError
from node.protocol.episodes import PYTHON, library_of, runs_code
from node.protocol.run import OWNER, Source, is_plugin
from node.rewards.plugins import (
    ENVIRONMENTS_GROUP,
    REWARD_GROUP,
    TASKS_GROUP,
    Plugin,
    find_plugins,
    how_to_get,
)
from node.rewards.sandbox import sandbox_problem

BUILT_IN = ("majority", "math", "number")
_PYTHON = Plugin(PYTHON, "{}.{}".format(*sys.version_info), PYTHON)


@dataclass(frozen=True)
class Capabilities:
    """Whether a node may run a model's code, and the plug-ins that it has been given."""

    code: bool = False
    plugins: tuple[Plugin, ...] = ()
    generators: tuple[Plugin, ...] = ()

    @property
    def graders(self) -> tuple[str, ...]:
        code = ["code", _PYTHON.label] if self.code else []
        return (*BUILT_IN, OWNER, *code, *(each.label for each in self.plugins))

    def plugin(self, name: str) -> Plugin | None:
        """The reward function or the environment of this name or label."""
        if name in (*BUILT_IN, "code", OWNER):
            return None
        return next((each for each in self.plugins if name in (each.name, each.label)), None)

    def environment(self, name: str) -> Plugin | None:
        return _PYTHON if self.code and name in (PYTHON, _PYTHON.label) else self.plugin(name)

    def flags(self, graders: Sequence[str] | None = None, with_folders: bool = True) -> list[str]:
        """Those that give another command these graders, or by default all that this one has."""
        if graders is None:
            has_code, plugins = self.code, list(self.plugins)
        else:
            has_code = any(each == "code" or runs_code(each) for each in graders)
            plugins = [each for each in map(self.plugin, graders) if each]
        flags = ["--allow-code"] if has_code else []
        for plugin in plugins:
            if plugin.source:
                flags += ["--plugin", plugin.target if with_folders else Path(plugin.target).name]
            elif library_of(plugin.name):
                flags += ["--plugin", plugin.name]
        return flags

    def lacks(self, source: Source) -> str | None:
        """What to do in order to get these tasks."""
        if source.reward in self.graders:
            return None
        if source.reward == "code":
            return "code tasks need --allow-code"
        name, _, version = source.reward.partition("@")
        if source.has_environment and name == PYTHON:
            return f"the tool python needs --allow-code, and Python {version}"
        if not is_plugin(source.reward):
            return f"the reward {source.reward!r} needs a newer intellect-node"
        what = "environment" if source.has_environment else "reward"
        return f"the {what} {source.reward} is missing: {how_to_get(source.reward, source.package)}"


def capabilities_from(allow_code: bool, plugins: list[str] | None) -> Capabilities:
    if allow_code and (problem := sandbox_problem()):
        raise UserError(f"cannot run code: {problem}")
    given = plugins or []
    rewards = find_plugins(ENVIRONMENTS_GROUP, []) | find_plugins(REWARD_GROUP, given)
    for name in given:
        if runs_code(name) and not allow_code:
            raise UserError(
                f"{name} may run what the model writes, in the sandbox; pass --allow-code"
            )
    generators = find_plugins(TASKS_GROUP, given)
    return Capabilities(allow_code, tuple(rewards.values()), tuple(generators.values()))
