"""Reads a user's TOML file into typed tables, with a hint at each mistake in it."""

import difflib
import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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


def convert(
    table: dict[str, Any], shape: type[T], path: Path, hints: Mapping[str, str] | None = None
) -> T:
    """`hints` say what to write in the place of some unknown keys."""
    info = msgspec.inspect.type_info(shape)
    if unknown := next(_unknown_keys(table, info, ""), None):
        advice = _advice(unknown, {**_places_in(info), **(hints or {})})
        raise UserError(f"{path}: unknown key {advice}")
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        # msgspec tells the place and the kind of a mistake only in its text.
        problem, _, place = str(error).partition(" - at `$.")
        problem = problem.replace("Object missing required field", "missing the key")
        if place:
            problem = f"{place.rstrip('`')}: {problem}"
        raise UserError(f"{path}: {problem}") from error


class _Unknown(NamedTuple):
    """A key and its value, after the `prefix` of a table in which these others are `known`."""

    prefix: str
    key: str
    value: object
    known: Collection[str]


def _unknown_keys(value: object, shape: msgspec.inspect.Type, prefix: str) -> Iterator[_Unknown]:
    if isinstance(shape, msgspec.inspect.UnionType):
        for choice in shape.types:
            yield from _unknown_keys(value, choice, prefix)
    if isinstance(shape, msgspec.inspect.VarTupleType) and isinstance(value, list):
        for item in value:
            yield from _unknown_keys(item, shape.item_type, prefix)
    if isinstance(shape, msgspec.inspect.StructType) and isinstance(value, dict):
        known = {each.name: each.type for each in shape.fields}
        for key, item in value.items():
            if key in known:
                yield from _unknown_keys(item, known[key], f"{prefix}{key}.")
            else:
                yield _Unknown(prefix, key, item, known)


def _advice(unknown: _Unknown, hints: Mapping[str, str]) -> str:
    """In a table that is unknown as a whole, as verl's are, its first key may be known."""
    name, key, value = unknown.prefix + unknown.key[:80], unknown.key, unknown.value
    close = difflib.get_close_matches(key, unknown.known, 1, cutoff=0.8)
    inner = name
    while key not in hints and not close and isinstance(value, dict) and value:
        key, value = next(iter(value.items()))
        inner += f".{key[:80]}"
    if key in hints:
        return f"{inner!r}; {hints[key]}"
    close = difflib.get_close_matches(unknown.key, unknown.known, 1)
    return f"{name!r}; " + (
        f"did you mean {close[0]!r}?" if close else f"known: {', '.join(unknown.known)}"
    )


def _places_in(shape: msgspec.inspect.Type) -> dict[str, str]:
    """For each key that a file's tables have, the hint for one who has put it elsewhere."""
    assert isinstance(shape, msgspec.inspect.StructType)
    places = defaultdict[str, list[str]](list)
    for table in shape.fields:
        kinds = getattr(table.type, "types", [table.type])
        keys = [each.name for kind in kinds for each in getattr(kind, "fields", ())]
        for key in keys:
            places[key].append(f"under [{table.name}]")
        if not keys:
            places[table.name].append("at the top, before any table")
    return {key: f"it belongs {' or '.join(found)}" for key, found in places.items()}
