"""A model's settings in words that transformers 4 and 5 both read. No torch.

Version 5 reads what version 4 wrote. Version 4 passes over `rope_parameters`, and so takes another
`rope_theta` without a word, and it fails on the tokenizer's config. A new run's description has the
words of both. A run that an earlier release began has signed one that lacks them, so its files are
put right only in the copies that users get.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from node.errors import UserError
from node.protocol.fields import MiB, digest_of
from node.runtime.files import hash_file, write_atomically
from node.runtime.model_files import read_object
from node.runtime.reading import read_limited

Settings = dict[str, Any]

#: The class that takes all its rules from tokenizer.json, by the name that every version knows.
AS_WRITTEN = "PreTrainedTokenizerFast"
MAX_SETTINGS_SIZE = 256 * MiB
# What a family calls in version 4 what version 5 has a common name for.
_RENAMED = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
}
_PADDING_LEFT = ("LlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
_OF_THE_LOADER = ("backend", "is_local", "local_files_only")


def portable_config(settings: Settings) -> Settings:
    """A model's config, with the keys that version 4 reads added."""
    more: Settings = {}
    if "dtype" in settings:
        more["torch_dtype"] = settings["dtype"]
    rope = settings.get("rope_parameters")
    if isinstance(rope, dict):
        more |= _rope_keys(rope, settings.get("model_type"))
    known = more | settings
    renamed = _RENAMED.get(str(settings.get("model_type")), {})
    more |= {old: known[new] for new, old in renamed.items() if new in known}
    return settings | {name: value for name, value in more.items() if name not in settings}


def portable_tokenizer_config(settings: Settings) -> Settings:
    """A tokenizer's config that version 4 can read.

    Version 5 saves all of a class's rules in tokenizer.json, and keeps too little for it.
    """
    if settings.get("backend") != "tokenizers":
        return settings
    settings = {name: value for name, value in settings.items() if name not in _OF_THE_LOADER}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    return without_class(settings)


def without_class(settings: Settings) -> Settings:
    """A tokenizer's config that leaves the rules to tokenizer.json."""
    # Version 4 would add `token_type_ids`, which `generate` refuses.
    supplied: Settings = {"model_input_names": ["input_ids", "attention_mask"]}
    if str(settings.get("tokenizer_class")).removesuffix("Fast") in _PADDING_LEFT:
        supplied["padding_side"] = "left"
    return supplied | settings | {"tokenizer_class": AS_WRITTEN}


_FILES: dict[str, Callable[[Settings], Settings]] = {
    "config.json": portable_config,
    "tokenizer_config.json": portable_tokenizer_config,
}


def make_portable(folder: Path) -> None:
    """Rewrites a folder's configs so that both versions read them.

    A file that has to change is kept beside the new one, hidden, as the run signed it.
    """
    for path in (folder / name for name in _FILES):
        if not path.is_file():
            continue
        if portable := _rewritten(path, path.name):
            write_atomically(_signed(path), read_limited(path, MAX_SETTINGS_SIZE))
            write_atomically(path, portable)


def restore_signed(folder: Path) -> None:
    """Undoes `make_portable`."""
    for path in (folder / name for name in _FILES):
        if _signed(path).exists():
            _signed(path).replace(path)


def signed_names(folder: Path) -> set[str]:
    """The names of its files, less those that `make_portable` added."""
    return {path.name for path in folder.iterdir()} - {_signed(Path(n)).name for n in _FILES}


def signed_hash(path: Path) -> str:
    """The hash that a file had before `make_portable`, unless it was edited since."""
    found = hash_file(path)
    original = _signed(path)
    if path.name in _FILES and original.is_file():
        portable = _rewritten(original, path.name)
        if portable and digest_of(portable) == found:
            return hash_file(original)
    return found


def as_json(settings: Settings) -> bytes:
    return f"{json.dumps(settings, indent=2)}\n".encode()


def _rewritten(path: Path, name: str) -> bytes | None:
    """The file's portable form, or None if it has it already or cannot be read."""
    try:
        settings = read_object(path, MAX_SETTINGS_SIZE)
    except UserError:
        return None
    portable = _FILES[name](settings)
    return None if json.dumps(portable) == json.dumps(settings) else as_json(portable)


def _signed(path: Path) -> Path:
    return path.with_name(f".{path.name}.signed")


def _rope_keys(rope: Settings, family: object) -> Settings:
    keys: Settings = {}
    full = rope.get("full_attention")
    if isinstance(full, dict):
        local = rope.get("sliding_attention")
        if family == "gemma3_text" and isinstance(local, dict):
            keys["rope_local_base_freq"] = local.get("rope_theta")
        rope = full
    if "rope_theta" not in rope:
        return {}
    scaling = dict(rope)
    keys |= {n: scaling.pop(n) for n in ("rope_theta", "partial_rotary_factor") if n in scaling}
    kind = scaling.get("rope_type", "default")
    if kind != "default":
        if family == "phi3":  # It refuses any key but these.
            factors = ("short_factor", "long_factor")
            scaling = {"type": kind} | {name: scaling.get(name) for name in factors}
        keys["rope_scaling"] = scaling
    return keys
