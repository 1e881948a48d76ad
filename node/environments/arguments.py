"""Gives the arguments of a tool call the types that the tool's JSON schema names."""

import ast
import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from node.environments.tool_calls import UNREADABLE
from node.protocol.chat import Tool

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


def tool_of(schema: Mapping[str, Any]) -> Tool:
    """The tool of a JSON schema, as chat templates take it."""
    function = schema["function"]
    parameters = function.get("parameters") or {}
    typed_names = (
        (name, tuple(sorted({*_types_in(each, parameters.get("$defs", {}))})))
        for name, each in parameters.get("properties", {}).items()
    )
    return Tool(function["name"], tuple(typed_names))


def _types_in(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> Iterator[str]:
    named = schema.get("type", [])
    yield from [named] if isinstance(named, str) else named
    yield from (_TYPES[type(each)] for each in schema.get("enum", ()) if type(each) in _TYPES)
    if schema.get("nullable"):
        yield "null"
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _types_in(choice, definitions)
    if referred := definitions.get(schema.get("$ref", "").rpartition("/")[2]):
        yield from _types_in(referred, {})


def typed(value: Any, types: Sequence[str], is_text: bool) -> Any:
    """The value in one of these types. If it cannot be read as any of them, it stays as it is.

    `is_text` says that the call's format writes the number 3 and the string "3" alike.
    """
    if not {*types} & {*_TYPES.values()} - {"null"}:  # It takes anything.
        return _literal(value) if is_text else value
    if not is_text and _is_among(value, types):
        return value
    read = _literal(value) if isinstance(value, str) else value
    if type(read) is float and read.is_integer() and "number" not in types:
        read = int(read)
    if type(read) is int and read in (0, 1) and {*types} <= {"boolean", "null"}:
        read = bool(read)
    if not isinstance(read, str) and _is_among(read, types):
        return read
    return json.dumps(value) if type(value) in (int, float) and "string" in types else value


def _is_among(value: Any, types: Sequence[str]) -> bool:
    return _TYPES.get(type(value)) in types or (type(value) is int and "number" in types)


def _literal(text: str) -> Any:
    """The value in JSON or in Python, since templates write both. Or else the text itself."""
    for read in (json.loads, ast.literal_eval):
        with suppress(*UNREADABLE), warnings.catch_warnings(action="ignore"):
            value = json.loads(json.dumps(read(text.strip())))
            if not isinstance(value, float) or math.isfinite(value):
                return value
    return text
