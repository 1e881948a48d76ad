"""All that the owner gave for a run, taken before any of it is interpreted.

A recipe is derived from this by code that gets corrected. So it is the origin, not the recipe, that
tells whether a config has changed.
"""

from datetime import datetime
from functools import cache
from typing import Any

import msgspec

from node.protocol.fields import Digest
from node.rewards.capabilities import Capabilities
from node.rewards.pool import imports_in
from trainer.config import Config, SourceConfig
from trainer.tasks.environments import env_spec_of
from trainer.tasks.rewards import formula_of
from trainer.tasks.sources import hash_source


class SourceContents(msgspec.Struct, frozen=True):
    """What a source's names stand for. Modules are the owner's own, each with its hash."""

    rows: str
    built_in: str | None
    #: The version of each reward function.
    plugins: dict[str, str]
    modules: dict[str, str]
    environment: str
    environment_modules: dict[str, str]


class Contents(msgspec.Struct, frozen=True):
    """What a config's names stand for. `model` has the hash of each of its files."""

    model: dict[str, Digest]
    sources: list[SourceContents]
    #: Stands for the rows of any validation set.
    validation: str = ""


class Traces(msgspec.Struct, frozen=True):
    """What a run that was stored without its `Contents` has in their place."""

    digest: str = ""
    pool: dict[str, Any] = {}
    versions: dict[str, str] = {}


class Origin(msgspec.Struct, frozen=True):
    """All that the owner gave for a run.

    `settings` is the config with every default, and with a Hugging Face model's revision. A
    migrated run may lack those and the `contents`, until it is next started.
    """

    settings: dict[str, Any] = {}
    contents: Contents | None = None
    #: What a key that is left out means for this run, where that is not today's default.
    defaults: dict[str, str] = {}
    traces: Traces | None = None
    #: The local time that its prompts give, if its chat template prints one.
    began: datetime | None = None


def contents_of_sources(config: Config, capabilities: Capabilities) -> list[SourceContents]:
    modules_of = cache(lambda plugins: imports_in(plugins).modules if plugins else {})

    def contents(source: SourceConfig) -> SourceContents:
        formula = formula_of(source, capabilities)
        env = env_spec_of(source, capabilities)
        return SourceContents(
            rows=source.source and hash_source(source, config.seed, capabilities),
            built_in=formula.built_in,
            plugins={each.name: each.version for each in formula.plugins},
            modules=modules_of(formula.plugins),
            environment=env.plugin.label if env else "",
            environment_modules=env.imports.modules if env else {},
        )

    return [contents(source) for source in config.tasks.sources]


def hash_validation(config: Config, capabilities: Capabilities) -> str:
    source = config.tasks.validation_source
    return hash_source(source, config.seed, capabilities) if source else ""
