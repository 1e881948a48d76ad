"""The files that go with every policy of a run: the starting model's own, as far as they are safe.

Saved again by the installed transformers, they would be in that version's words, which another
version may misread. As they were written, whatever loads the starting model loads the result.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedModel
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from node.errors import UserError
from node.model.settings import read_settings
from node.model.traits import is_mixture
from node.runtime.model_files import read_object
from node.runtime.portable import (
    MAX_SETTINGS_SIZE,
    Settings,
    as_json,
    portable_config,
    portable_tokenizer_config,
    without_class,
)
from node.runtime.reading import read_limited
from trainer.model.tokenizer import ROLES, tokenizer_by_class

# These hold data alone. Some tokenizer classes make their rules from a vocabulary's own files.
_UNCHANGED = (
    *("generation_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
    "sentencepiece.bpe.model",
)
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
# Keys that name code to run, or a path on the machine that saved them.
_UNSAFE_ENDINGS = ("auto_map", "_file", "_files", "_path")
# Tokenizer classes differ in how they split, normalise and decode such things.
_PROBE = " It's  2024!\n\n\tZoe\u0308's \ufb01 \u4e2d\u6587 x=3.14159;   END "


def write_description(source: Path, outline: PreTrainedModel, tokenizer: Any, folder: Path) -> None:
    """Describe the model in `source`, of which the run has made this outline and tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in filter(Path.is_file, (source / name for name in _UNCHANGED)):
        if path.suffix == ".json":
            read_object(path, MAX_SETTINGS_SIZE)  # So that no run publishes a damaged one.
        (folder / path.name).write_bytes(read_limited(path, MAX_SETTINGS_SIZE))
    (folder / "config.json").write_bytes(as_json(portable_config(_config(source, outline))))
    (folder / _TOKENIZER).write_bytes(_rules(source / _TOKENIZER, tokenizer))

    settings = _tokenizer_config(source)
    templates = tokenizer.chat_template
    if isinstance(templates, dict):  # A policy can have no subfolder.
        settings["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    elif templates and (source / _TEMPLATE).is_file():
        (folder / _TEMPLATE).write_bytes(templates.encode())
    elif templates:
        settings["chat_template"] = templates
    (folder / _TOKENIZER_CONFIG).write_bytes(as_json(portable_tokenizer_config(settings)))
    if not _can_keep_class(folder, settings, tokenizer):
        named = {role: str(token) for role in ROLES if (token := getattr(tokenizer, role))}
        settings = without_class(portable_tokenizer_config(settings | named))
        (folder / _TOKENIZER_CONFIG).write_bytes(as_json(settings))


def _config(source: Path, outline: PreTrainedModel) -> Settings:
    """It says what the weights have become: a causal text model in bf16."""
    written, settings = read_object(source / "config.json"), read_settings(source)
    settings.pop("name_or_path", None)
    settings["architectures"] = [type(outline).__name__]
    if written.get("model_type") == "mistral":  # Only some versions read it as a Ministral.
        settings |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    whole = json.loads(outline.config.to_json_string())
    if is_mixture(whole) != is_mixture(settings):
        settings = whole | settings  # The thresholds go by this file, and know no defaults.
    dtypes = [name for name in ("dtype", "torch_dtype") if name in settings] or ["torch_dtype"]
    return settings | dict.fromkeys(dtypes, "bfloat16")


def _rules(path: Path, tokenizer: Any) -> bytes:
    """Nodes read this file alone, so it gets what the other files add, such as special tokens."""
    used = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    if not path.is_file():
        return json.dumps(used).encode()
    data = read_limited(path, MAX_SETTINGS_SIZE)
    written = json.loads(Tokenizer.from_buffer(data).to_str())
    del used["post_processor"]  # Nodes add no tokens by it, and each loader has its own way.
    changes = {name: value for name, value in used.items() if value != written.get(name)}
    return json.dumps(json.loads(data) | changes).encode() if changes else data


def _tokenizer_config(source: Path) -> Settings:
    path = source / _TOKENIZER_CONFIG
    settings = read_object(path, MAX_SETTINGS_SIZE) if path.is_file() else {}
    return {name: value for name, value in settings.items() if not name.endswith(_UNSAFE_ENDINGS)}


def _can_keep_class(folder: Path, settings: Settings, tokenizer: Any) -> bool:
    """Not if it is the folder's own code, or reads text otherwise than the run did."""
    name = settings.get("tokenizer_class")
    if name and not tokenizer_class_from_name(str(name)):
        return False
    if settings.get("add_bos_token") and not tokenizer("")["input_ids"]:
        return True  # In transformers 4, it is the class that adds this token.

    def reading(by: Any) -> tuple[list[int], str]:
        tokens = by(f"{_PROBE}{tokenizer.eos_token or ''}{_PROBE}")["input_ids"]
        return tokens, by.decode(tokens)

    with suppress(UserError):
        return reading(tokenizer_by_class(folder)) == reading(tokenizer)
    return False
