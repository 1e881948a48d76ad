"""The run that a config asks for: what its names stand for, and the recipe that it gives."""

import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from node.model.hub import is_folder, split_revision
from node.model.precision import TINY_MODEL
from node.protocol.fields import Digest, encode
from node.protocol.run import Precision, Run, recipe_of
from node.runtime.files import hash_file
from node.runtime.model_files import ADAPTER_WEIGHTS
from node.transfer.local_model import in_cache
from trainer.config import Config, PoolConfig, VerificationConfig
from trainer.run.changes import table_of
from trainer.state.results import Results
from trainer.tasks.origin import Contents, Origin, SourceContents
from trainer.tasks.prepared import Tasks

if TYPE_CHECKING:
    from trainer.run.preparer import Preparer


@dataclass(frozen=True)
class Draft:
    """A run that is not signed yet, with its two folders."""

    run: Run
    tasks: Tasks
    description: Path
    pages: Path
    began: datetime


class RequestedRun:
    """A config, and what follows from it. Nothing is read or derived twice.

    `stated` are the dotted keys that the owner wrote.
    """

    def __init__(
        self,
        config: Config,
        stated: Collection[str],
        preparer: "Preparer",
        scratch: Path,
        cache: Path,
    ) -> None:
        self.config = config
        self._stated = stated
        self._preparer = preparer
        self._scratch = scratch
        self._cache = cache
        self._models: dict[str, tuple[str, dict[str, Digest]]] = {}
        self._sources: dict[bytes, tuple[list[SourceContents], str]] = {}
        self._drafts: dict[tuple[str, str], list[Draft]] = {}

    def as_meant_for(self, results: Results) -> Config:
        """What the config leaves open is as it was when that run began."""
        config = self.config
        for key, value in self._kept(results.origin.defaults).items():
            table, name = key.split(".")
            config = replace(config, **{table: replace(getattr(config, table), **{name: value})})
        name, wanted = split_revision(config.model)
        before = results.origin.settings.get("model") or recipe_of(results.run).model.name
        stored, revision = split_revision(str(before))
        if wanted or name != stored or is_folder(name) or name == TINY_MODEL:
            return config
        if not revision and (cached := in_cache(name)):
            revision = cached.name  # The one that the run was last loaded from.
        return replace(config, model=f"{name}@{revision}") if revision else config

    def pinned(self, config: Config) -> Config:
        return replace(config, model=self._model(config.model)[0])

    def files_of(self, model: str) -> dict[str, Digest]:
        return self._model(model)[1]

    def contents(self, config: Config) -> Contents:
        key = encode(config.tasks)
        if key not in self._sources:
            self._sources[key] = self._preparer.identify_sources(config)
        return Contents(self.files_of(config.model) | _adapters_file(config), *self._sources[key])

    def origin(self, config: Config, defaults: dict[str, str], began: datetime) -> Origin:
        """The keys that may be many, and bear on nothing, are left at their defaults."""
        checks = VerificationConfig(eos_floor=config.verification.eos_floor)
        kept = replace(self.pinned(config), pool=PoolConfig(), verification=checks)
        return Origin(table_of(kept), self.contents(config), self._kept(defaults), began=began)

    def draft(self, config: Config, began: datetime, precision: Precision | None = None) -> Draft:
        """For a run that `began` then. `precision` is what `auto` is to mean."""
        config = self.pinned(config)
        drafts = self._drafts.setdefault((config.model, str(config.tasks.graded_by)), [])
        draft = next((d for d in drafts if d.began == began or not d.tasks.is_dated), None)
        if draft is None:
            folder = self._scratch / f"draft-{sum(map(len, self._drafts.values()))}"
            folder.mkdir(exist_ok=True)
            description, pages = folder / "description", folder / "pages"
            recipe, tasks = self._preparer.derive(config, description, pages, began)
            pool = config.pool
            run = Run(config.name, secrets.token_hex(32), recipe, pool.members_only, pool.needs)
            draft = Draft(run, tasks, description, pages, began)
            drafts.append(draft)
        if not precision or config.precision != "auto":
            return draft
        assert draft.run.recipe
        run = replace(draft.run, recipe=replace(draft.run.recipe, precision=precision))
        return Draft(run, draft.tasks, draft.description, draft.pages, draft.began)

    def _kept(self, defaults: dict[str, str]) -> dict[str, str]:
        """Those that the config leaves open. Several rewards mean that the owner grades."""
        decided = {*self._stated}
        if any(source.rewards for source in self.config.tasks.sources):
            decided.add("tasks.graded_by")
        return {key: value for key, value in defaults.items() if key not in decided}

    def _model(self, name: str) -> tuple[str, dict[str, Digest]]:
        if name not in self._models:
            found = self._preparer.identify_model(name, self._cache)
            self._models[name] = self._models[found[0]] = found
        return self._models[name]


def _adapters_file(config: Config) -> dict[str, Digest]:
    """An adapter that a run starts from counts among its model's weights."""
    if not (config.lora and config.lora.adapter):
        return {}
    return {f"start/{ADAPTER_WEIGHTS}": hash_file(Path(config.lora.adapter, ADAPTER_WEIGHTS))}


def stored_config(results: Results) -> Config | None:
    """The one that it was last started with, if that is known."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(results.origin.settings, Config)
    return None
