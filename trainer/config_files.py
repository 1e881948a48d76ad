"""Reads the files that a config takes settings from: a chat template, and an adapter's config."""

import json
import math
import os
from pathlib import Path
from typing import Any

from node.errors import UserError
from node.protocol.fields import MiB
from node.runtime.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_object
from node.runtime.reading import read_limited

# The longest that a known model has is 20 kB.
_MAX_TEMPLATE_SIZE = 1 * MiB


def with_named_files(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """The config's table, with what those files say. Their names start from the config's folder."""
    table = dict(table)
    template, lora = table.get("chat_template"), table.get("lora")
    if isinstance(template, str) and "{{" not in template:
        table["chat_template"] = _template_in(path.parent / os.path.expanduser(template))
    if isinstance(lora, dict) and isinstance(lora.get("adapter"), str):
        folder = (path.parent / os.path.expanduser(lora["adapter"])).absolute()
        own = _settings_of(folder)
        for key in ("rank", "alpha"):
            if lora.get(key, own[key]) != own[key]:
                raise UserError(f"{path}: lora.{key} is not the adapter's, which is {own[key]}")
        table["lora"] = lora | own | {"adapter": str(folder)}
    return table


def _template_in(path: Path) -> str:
    data = read_limited(path, _MAX_TEMPLATE_SIZE)
    if not data.strip():
        raise UserError(f"the chat template {path} is empty")
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"cannot read {path}: save it as UTF-8") from error


def _settings_of(folder: Path) -> dict[str, Any]:
    """Its layers are read from its weights, later."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(
            f"lora.adapter must be a folder with {ADAPTER_WEIGHTS}, which {folder} is not; "
            "get one from Hugging Face with 'hf download NAME --local-dir FOLDER'"
        )
    settings = read_object(folder / ADAPTER_CONFIG)
    match settings.get("r"), settings.get("lora_alpha"):
        case int(rank), (int() | float()) as alpha if rank > 0:
            factor = math.sqrt(rank) if settings.get("use_rslora") else 1
            return {"rank": rank, "alpha": alpha * factor}
    raise UserError(f"{folder / ADAPTER_CONFIG} needs an r and a lora_alpha")
