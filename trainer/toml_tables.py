"""Reads a user's TOML file into typed tables, with a hint at each mistake in it."""

import difflib
import json
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from node.errors import UserError
from node.protocol.fields import MiB
from node.runtime.nesting import TOO_DEEP, shallow
from node.runtime.reading import read_limited

# Room for the keys of twice as many nodes as a pool can hold.
_MAX_TOML_SIZE = 4 * MiB
# tomllib's time and memory grow with the square of a key's parts, so these are refused unparsed.
_MAX_KEY_PARTS = 16
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MAX_KEY_PARTS}}}")


class ConfigTable(msgspec.Struct, frozen=True, kw_only=True):
    """A TOML table in which an unknown key is an error."""


def read_toml(path: Path) -> dict[str, Any]:
    data = read_limited(path, _MAX_TOML_SIZE)
    try:
        text = data.decode(json.detect_encoding(data))
        if _LONG_KEY.search(text):
            raise UserError(f"{path} has a key of more than {_MAX_KEY_PARTS} dotted parts")
        return shallow(tomllib.loads(text))
    except RecursionError:
        raise UserError(f"{path} is not valid TOML: {TOO_DEEP}") from None
    except ValueError as error:
        # Text that was copied from a web page has these, and they look like any other space.
        hint = "; it has no-break spaces, so retype them" if b"\xc2\xa0" in data else ""
        raise UserError(f"{path} is not valid TOML: {error}{hint}") from error


T = TypeVar("T", bound=ConfigTable)


def convert(table: dict[str, Any], shape: type[T], path: Path) -> T:
    _check_keys(table, msgspec.inspect.type_info(shape), path, "")
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        # msgspec tells the place and the kind of a mistake only in its text.
        problem, _, place = str(error).partition(" - at `$.")
        problem = problem.replace("Object missing required field", "missing the key")
        if place:
            problem = f"{place.rstrip('`')}: {problem}"
        raise UserError(f"{path}: {problem}") from error


def _check_keys(value: object, shape: msgspec.inspect.Type, path: Path, prefix: str) -> None:
    if isinstance(shape, msgspec.inspect.UnionType):
        for choice in shape.types:
            _check_keys(value, choice, path, prefix)
    if isinstance(shape, msgspec.inspect.VarTupleType) and isinstance(value, list):
        for item in value:
            _check_keys(item, shape.item_type, path, prefix)
    if isinstance(shape, msgspec.inspect.StructType) and isinstance(value, dict):
        known = {each.name: each.type for each in shape.fields}
        for key, item in value.items():
            if key not in known:
                close = difflib.get_close_matches(key, known, 1)
                hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
                raise UserError(f"{path}: unknown key {prefix + key[:80]!r}; {hint}")
            _check_keys(item, known[key], path, f"{prefix}{key}.")
