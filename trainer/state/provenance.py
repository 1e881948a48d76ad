"""What a run was started with: its whole config and the versions, and how two runs differ."""

import importlib.metadata
import json
import platform
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import tomli_w

from node import __version__
from node.errors import UserError
from node.protocol.run import recipe_of
from node.rewards.abilities import Abilities
from node.runtime.files import write_atomically
from trainer.config import Config, read_toml
from trainer.state.results import Results

CONFIG_FILE, VERSIONS_FILE = "config.toml", "versions.json"
_PACKAGES = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "math-verify")
_MOST_CHANGES = 8


def save_provenance(results: Results, config: Config, abilities: Abilities, step: int) -> None:
    """What an earlier start wrote otherwise is kept, under the step at which it was replaced."""
    versions = {"intellect-node": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    versions |= {each.name: each.version for each in abilities.plugins}
    texts = {
        CONFIG_FILE: tomli_w.dumps(_table_of(config)),
        VERSIONS_FILE: json.dumps(versions, indent=2),
    }
    for name, text in texts.items():
        path = results.folder / name
        if path.exists() and path.read_bytes() != text.encode():
            earlier = path.with_suffix(f".until-step-{step}{path.suffix}")
            if not earlier.exists():  # If it does, no step was made with the present one.
                write_atomically(earlier, path.read_bytes())
        write_atomically(path, text.encode())


def saved_config(results: Results) -> dict[str, Any]:
    """Empty for a run that has none, as those of the first release."""
    with suppress(UserError):
        return read_toml(results.folder / CONFIG_FILE)
    return {}


def changes_since(earlier: Results, results: Results, config: Config) -> list[str]:
    before, now = dict(_flat(saved_config(earlier))), dict(_flat(_table_of(config)))
    changes = [
        f"{key} ({before.get(key, 'none')!s:.60} -> {now.get(key, 'none')!s:.60})"
        for key in sorted({*before, *now})
        if before and before.get(key) != now.get(key)
    ]
    old, new = recipe_of(earlier.run), recipe_of(results.run)
    differences = {
        "the tasks or their rewards": (old.sources, _answers(earlier))
        != (new.sources, _answers(results)),
        "the model's files": old.model != new.model,
        "the sampling": not before and old.sampling != new.sampling,
    }
    changes = [what for what, differs in differences.items() if differs] + changes
    more = len(changes) - _MOST_CHANGES
    return changes[:_MOST_CHANGES] + [f"{more} more keys"] * (more > 0)


def _answers(results: Results) -> set[str]:
    return {path.name for path in results.answers.glob("*")}


def _table_of(config: Config) -> dict[str, Any]:
    """With every default. TOML has no value for a key that is not set."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(each) for key, each in value.items() if each is not None}
        return [*map(bare, value)] if isinstance(value, list | tuple) else value

    return dict(bare(msgspec.to_builtins(config)))


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
