"""A model folder's tokenizer."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from node.errors import UserError
from node.model.settings import blaming
from node.protocol.fields import MiB
from node.runtime.model_files import read_object
from node.runtime.reading import read_limited

# Gemma's tokenizer.json, of 262,000 tokens, has 33 MB.
_MAX_FILE_SIZE = 256 * MiB
_FILES = (
    "chat_template.jinja",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "tokenizer.json",
)
# A multimodal model may have its template only here, for its processor.
_PROCESSORS_TEMPLATE = "chat_template.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = {*_FILES, *VOCABULARIES, _PROCESSORS_TEMPLATE, "merges.txt"}
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def tokenizer_by_class(folder: Path) -> Any:
    """As `AutoTokenizer` makes it, which takes only the vocabulary from tokenizer.json."""
    return _load(AutoTokenizer, folder)


def tokenizer_as_written(folder: Path) -> Any:
    """The rules in tokenizer.json are those that the model was trained with.

    A tokenizer class puts its own in their place: Llama's loses every space of R1-Distill-Llama.
    """
    if not (folder / "tokenizer.json").exists():
        return tokenizer_by_class(folder)
    written = _load(PreTrainedTokenizerFast, folder)
    with suppress(UserError):  # Its class may be code of the folder's own.
        usual = tokenizer_by_class(folder)
        if usual.is_fast and usual.backend_tokenizer.to_str() == written.backend_tokenizer.to_str():
            written = usual
        # A config may leave it to the class to name these.
        for role in ROLES:
            if not getattr(written, role) and getattr(usual, role) in written.get_added_vocab():
                setattr(written, role, getattr(usual, role))
    if isinstance(written.chat_template, str):  # An editor's mark would open every prompt.
        written.chat_template = written.chat_template.removeprefix("\ufeff")
    return written


def _load(kind: Any, folder: Path) -> Any:
    for path in (folder / name for name in _FILES if (folder / name).exists()):
        _check(path)
    with blaming(f"the tokenizer in {folder}"):
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
        longest = tokenizer.model_max_length
        if not isinstance(longest, int | float):
            raise TypeError(f"model_max_length in its config must be a number, not {longest!r}")
        tokenizer("0")  # Some settings are first read here.
        if not tokenizer.chat_template and (folder / _PROCESSORS_TEMPLATE).is_file():
            tokenizer.chat_template = read_object(folder / _PROCESSORS_TEMPLATE)["chat_template"]
    return tokenizer


def _check(path: Path) -> None:
    """transformers would not say which file it cannot read."""
    data = read_limited(path, _MAX_FILE_SIZE)
    if path.suffix == ".json" and json.detect_encoding(data) != "utf-8":
        raise UserError(f"cannot read {path}: save it as UTF-8, with no byte order mark")
    with blaming(path):
        data.decode()
    if path.suffix == ".json":
        read_object(path, _MAX_FILE_SIZE)
