"""What a run was started with: its whole config and the versions."""

import importlib.metadata
import json
import platform
from contextlib import suppress
from typing import Any

import tomli_w

from node import __version__
from node.errors import UserError
from node.rewards.capabilities import Capabilities
from node.runtime.files import write_atomically
from trainer.config import Config
from trainer.run.changes import table_of
from trainer.state.results import Results
from trainer.toml_tables import read_toml

CONFIG_FILE = "config.toml"
VERSIONS_FILE = "versions.json"
_PACKAGES = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "math-verify")


def save_provenance(
    results: Results, config: Config, capabilities: Capabilities, step: int
) -> None:
    """Writes the config and the versions into the run's folder.

    What an earlier start wrote otherwise is kept, under the step at which it was replaced.
    """
    versions = {"intellect-node": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    versions |= {each.name: each.version for each in capabilities.plugins}
    texts = {
        CONFIG_FILE: tomli_w.dumps(table_of(config)),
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
    """The run's own copy of its config, or an empty table if it has none."""
    with suppress(UserError):
        return read_toml(results.folder / CONFIG_FILE)
    return {}
