"""Tool calls, in the formats that chat templates teach their models.

Every node must read a reply alike, so no message here comes from a library.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from node.rewards.answers import after_thinking

#: In one turn. Further ones are passed over.
MAX_CALLS = 16
#: For a model whose template has no format of its own.
USUAL_FORMAT = "tagged-json"
_OPENER, _CLOSER = "<tool_call>", "</tool_call>"


class ToolCall(NamedTuple):
    """Where the arguments `are_texts`, the tool's types decide how each is to be read."""

    name: str = ""
    arguments: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    are_texts: bool = False
    #: Why the call cannot be read.
    fault: str = ""


class Format(NamedTuple):
    """`closer` is the text with which a call ends."""

    read: Callable[[str], Iterator[ToolCall]]
    closer: str


def calls_in(reply: str, format_name: str) -> list[ToolCall]:
    """Those that follow the model's thinking."""
    if not format_name:
        return []
    return [*islice(FORMATS[format_name].read(after_thinking(reply)), MAX_CALLS)]


def written(name: str, arguments: dict[str, Any]) -> str:
    """In the usual format."""
    return f"{_OPENER}\n{json.dumps({'name': name, 'arguments': arguments})}\n{_CLOSER}"


def _object_in(text: Any) -> dict[str, Any] | None:
    try:
        value = json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _from_json(body: str) -> ToolCall:
    call = _object_in(body) or {}
    arguments = _object_in(call.get("arguments", call.get("parameters", {})))
    if not isinstance(call.get("name"), str) or arguments is None:
        return ToolCall(fault="A tool call must be a JSON object with a name and arguments.")
    return ToolCall(call["name"], arguments)


def _from_xml(body: str) -> ToolCall:
    if not (name := re.match(r"\s*<function=([^>\n]+)>", body)):
        return ToolCall(fault="A tool call must open with <function=NAME>.")
    pairs = (each.partition(">") for each in body.split("<parameter=")[1:])
    values = {key: rest.partition("</parameter>")[0] for key, _, rest in pairs}
    bare = {key: each.removeprefix("\n").removesuffix("\n") for key, each in values.items()}
    return ToolCall(name[1], bare, are_texts=True)


def _from_pairs(body: str) -> ToolCall:
    name, *rest = body.split("<arg_key>")
    pairs = (each.partition("</arg_key>") for each in rest)
    values = {
        key: after.partition("<arg_value>")[2].partition("</arg_value>")[0]
        for key, _, after in pairs
    }
    return ToolCall(name.strip(), values, are_texts=True)


def _tagged(read: Callable[[str], ToolCall]) -> Format:
    def read_all(text: str) -> Iterator[ToolCall]:
        for body, closer, _ in (each.partition(_CLOSER) for each in text.split(_OPENER)[1:]):
            yield read(body) if closer else ToolCall(fault=f"The tool call lacks its {_CLOSER}.")

    return Format(read_all, _CLOSER)


def _bare(text: str) -> Iterator[ToolCall]:
    body = text.strip().removeprefix("<|python_tag|>")
    if re.match(r'\{\s*"(name|type)"', body):
        yield _from_json(body)


def _marked(text: str) -> Iterator[ToolCall]:
    for name, _, body in (each.partition("[ARGS]") for each in text.split("[TOOL_CALLS]")[1:]):
        if (arguments := _object_in(body)) is None:
            yield ToolCall(fault="A tool call must have [ARGS] and a JSON object.")
        else:
            yield ToolCall(name.strip(), arguments)


FORMATS = {
    USUAL_FORMAT: _tagged(_from_json),  # Qwen2.5, Qwen3 and Hermes
    "tagged-xml": _tagged(_from_xml),  # Qwen3.5, Qwen3-Coder and Nemotron 3
    "tagged-pairs": _tagged(_from_pairs),  # GLM
    "bare-json": Format(_bare, "}"),  # Llama 3
    "marked-json": Format(_marked, "}"),  # Mistral
}
