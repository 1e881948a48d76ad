"""What the owner learns of a source's environment, before any of its tasks is read."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from node.environments.env import EnvTraits, Row
from node.environments.processes import EnvHostProcess
from node.errors import UserError
from node.protocol.episodes import PYTHON, Episode, library_of
from node.protocol.tasks import ConformanceSuite
from node.rewards.capabilities import Capabilities, capabilities_from
from node.rewards.plugins import Plugin
from node.runtime.child import ChildFailed
from trainer.config import SourceConfig
from trainer.tasks.problem import Problem

if TYPE_CHECKING:
    from node.environments.host import EnvHost

_TIMEOUT = Episode("").timeout


@dataclass(frozen=True)
class EnvSpec:
    """A source's environment. `episode` lacks the row, and all that a chat template decides."""

    plugin: Plugin
    episode: Episode
    imports: ConformanceSuite
    traits: EnvTraits

    def rows(self, seed: int) -> list[Row]:
        with _host(self.plugin, self.episode.options) as host:
            return host.rows(seed)

    def as_it_reads(self, row: str) -> str:
        """The row without the columns that it does not read, which may hold the answer."""
        columns = self.traits.columns
        if columns is None:
            return row
        return json.dumps({name: v for name, v in json.loads(row).items() if name in columns})

    def around(self, problem: Problem, row: str) -> Problem:
        """The problem as an episode. The tool `python` gets no row, which may hold the answer."""
        episode = self.episode
        row = episode.row if self.plugin.target == PYTHON else row
        own = Episode(episode.environment, episode.options, row, episode.timeout)
        return replace(
            problem,
            episode=own,
            tools=json.dumps(self.traits.tools),
            is_spoken_to=self.traits.speaks,
        )


def owners_capabilities(
    sources: Iterable[SourceConfig], allow_code: bool, plugins: list[str] | None
) -> Capabilities:
    """An owner who names a library's environment has allowed it."""
    return capabilities_from(allow_code, [*(plugins or ()), *library_environments(sources)])


def library_environments(sources: Iterable[SourceConfig]) -> list[str]:
    return [
        each.environment_name
        for each in sources
        if each.environment_name and library_of(each.environment_name)
    ]


def env_spec_of(source: SourceConfig, capabilities: Capabilities) -> EnvSpec | None:
    name = source.environment_name
    if not name:
        return None
    plugin = capabilities.environment(name)
    if not plugin:
        how = "--allow-code" if name == PYTHON else f"--plugin FILE.py:{name}"
        raise UserError(f"the environment {name!r} is not here; pass {how}")
    options = json.dumps(source.environment_options or {}, sort_keys=True, default=str)
    episode = Episode(plugin.label, options, timeout=source.environment_timeout or _TIMEOUT)
    env = _load_spec(plugin, episode)
    if env.traits.needs_own_rows and not source.has_own_rows:
        raise UserError(f"the environment {name} has tasks of its own; leave out tasks.source")
    if source.has_own_rows and plugin.target == PYTHON:
        raise UserError("the tool python has no tasks of its own; name them in tasks.source")
    return env


@cache
def _load_spec(plugin: Plugin, episode: Episode) -> EnvSpec:
    with _host(plugin, episode.options) as host:
        return EnvSpec(plugin, episode, host.imports(), host.traits())


@contextmanager
def _host(plugin: Plugin, options: str) -> Iterator["EnvHost"]:
    try:
        with closing(EnvHostProcess(plugin, options)) as process:
            yield process.host
    except ChildFailed as error:
        raise UserError(f"cannot use the environment {plugin.name}: {error}") from error
