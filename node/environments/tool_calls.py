"""Reads the tool calls in a reply, in the format that the model's chat template gives them.

Every node must read a reply alike, so no message here comes from a library. transformers'
`parse_response` reads only the one dialect of JSON: on a whole reply it ends a call at a mark
within a string, and its results differ between the versions that nodes may have.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from node.environments.marks import NAME, TAG, pattern_of, pieces_of
from node.protocol.chat import CallFormat

#: In one turn. Further ones are passed over.
MAX_CALLS = 16
#: For a model whose template has no format of its own. It is that of Qwen2.5 and Hermes.
USUAL_FORMAT = CallFormat("object", "<tool_call>", "</tool_call>")
# Each closing mark within a string takes one more try.
_MAX_CLOSERS = 16
# A call with no opener is the whole reply.
_BARE_OBJECT = rf'\A\s*+(?:{TAG.pattern})?\s*+(?=\{{\s*"(?:name|type)")'
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_FAULTS = {
    "object": "A tool call must be a JSON object with a name and arguments.",
    "json": "A tool call must have a name and a JSON object.",
    "python": "A tool call must be a name with keyword arguments that are literals.",
    "pairs": "A tool call must have a name, and each argument within its tags.",
}
#: What the readers of JSON and of Python raise for a text that the model has written.
UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
_BLANKS = re.compile(r"\s*")


class ToolCall(NamedTuple):
    """A tool's name and its arguments, or else the `fault` for which they cannot be read."""

    name: str = ""
    arguments: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    fault: str = ""


#: Some calls, and the place in the text at which their closer ends.
_Read = tuple[list[ToolCall], int]


def opener_pattern(form: CallFormat) -> str:
    """A call begins with its opener's first tag. If the rest does not follow, it is malformed."""
    opener = form.opener.strip()
    if not opener:
        return _BARE_OBJECT
    first = pieces_of(opener)[0]
    return pattern_of(first if TAG.fullmatch(first) else opener)


def split_calls(text: str, form: CallFormat) -> tuple[str, list[ToolCall]]:
    """The text around the calls, and the calls. The arguments of `pairs` are all texts."""
    opener = re.compile(opener_pattern(form))
    around: list[str] = []
    calls: list[ToolCall] = []
    place = 0
    while len(calls) < MAX_CALLS and (found := opener.search(text, place)):
        around.append(text[place : found.start()])
        try:
            start = _past(form.opener, text, found.start()) if form.opener.strip() else found.end()
            read, place = _READERS[form.syntax](text, start, form)
        except UNREADABLE:
            read, place = _malformed(text, found.end(), form)
        calls += read
    said = "".join([*around, text[place:]])
    if calls:
        for wrapper in form.wrappers:
            said = re.sub(pattern_of(wrapper), "", said)
    return said, calls[:MAX_CALLS]


def written(name: str, arguments: dict[str, Any]) -> str:
    """A call in the usual format."""
    call = json.dumps({"name": name, "arguments": arguments})
    return f"{USUAL_FORMAT.opener}\n{call}\n{USUAL_FORMAT.closer}"


def _malformed(text: str, start: int, form: CallFormat) -> _Read:
    """A call that cannot be read. It reaches to its closing tag, or to the next call."""
    following = re.compile(opener_pattern(form)).search(text, max(1, start))
    end = following.start() if following else len(text)
    fault = _FAULTS[form.syntax]
    if tags := TAG.findall(form.closer):
        tag = tags[-1]
        place = text.find(tag, start, end)
        if place < 0:
            fault = f"The tool call lacks its {tag}."
        else:
            end = place + len(tag)
    return [ToolCall(fault=fault)], end


def _match(pattern: str, text: str, start: int) -> re.Match[str]:
    """Match after any blanks, or raise `ValueError`."""
    blanks = _BLANKS.match(text, start)
    found = blanks and re.compile(pattern).match(text, blanks.end())
    if not found:
        raise ValueError
    return found


def _past(mark: str, text: str, start: int) -> int:
    return _match(pattern_of(mark), text, start).end()


def _object_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    return json.JSONDecoder().raw_decode(text, _match(r"\{", text, start).start())


def _read_objects(text: str, start: int, form: CallFormat) -> _Read:
    calls = []
    while True:
        call, end = _object_at(text, start)
        arguments: Any = next(
            (call[key] for key in _ARGUMENT_KEYS if call.get(key) is not None), {}
        )
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(call.get("name"), str) and isinstance(arguments, dict)):
            raise ValueError
        calls.append(ToolCall(call["name"], arguments))
        following = re.compile(rf"\s*+{pattern_of(form.separator)}\s*+(?=\{{)").match(text, end)
        if not (form.separator and following):
            return calls, _past(form.closer, text, end)
        start = following.end()


def _read_json(text: str, start: int, form: CallFormat) -> _Read:
    # gpt-oss writes other marks between the two than its template does.
    name = _match(rf"({NAME})[^{{]{{0,128}}(?=\{{)", text, start)
    if not form.quote:
        arguments, end = _object_at(text, name.end())
        return [ToolCall(name[1], arguments)], _past(form.closer, text, end)
    return _to_closer(text, name.end(), form, lambda body: [ToolCall(name[1], _quoted(body, form))])


def _quoted(body: str, form: CallFormat) -> dict[str, Any]:
    from transformers.utils.chat_parsing import parse_response

    dialect = {"string_delims": [[form.quote, form.quote]], "unquoted_keys": True}
    fields = {"arguments": {"content": "json", "content_args": dialect}}
    message = parse_response(body, {"start_anchor": form.opener, "fields": fields}, prefix="")
    return dict(message.get("arguments", {}))


def _read_python(text: str, start: int, form: CallFormat) -> _Read:
    def read(body: str) -> list[ToolCall]:
        with suppress(SyntaxError):
            return [*_python_calls(body)]
        return [*_python_calls(body.strip().replace("\n", r"\n"))]  # Some templates escape nothing.

    return _to_closer(text, start, form, read)


def _python_calls(source: str) -> Iterator[ToolCall]:
    with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know.
        module = _JsonWords().visit(ast.parse(source.strip()))
    if not module.body:
        raise ValueError
    for statement in module.body:
        value = getattr(statement, "value", None)
        calls = value.elts if isinstance(value, ast.Tuple) else [value]
        for call in calls:
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError
            arguments = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            yield ToolCall(ast.unparse(call.func), json.loads(json.dumps(arguments)))


class _JsonWords(ast.NodeTransformer):
    """Templates write the values within a Python call as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _to_closer(
    text: str, start: int, form: CallFormat, read: Callable[[str], list[ToolCall]]
) -> _Read:
    """Up to the first closer that leaves a whole call, since others may stand within strings."""
    closers = re.compile(pattern_of(form.closer) or r"\Z").finditer(text, start)
    for closer in islice(closers, _MAX_CLOSERS):
        with suppress(*UNREADABLE):
            return read(text[start : closer.start()]), closer.end()
    raise ValueError


def _read_pairs(text: str, start: int, form: CallFormat) -> _Read:
    """A value ends only where the next key or the call's whole closer follows."""
    name = _match(NAME, text, start)
    with suppress(ValueError):
        return [ToolCall(name[0], {})], _past(form.bare_closer or form.closer, text, name.end())
    key = rf"\s*(?P<key>{NAME})\s*(?:{'|'.join(map(pattern_of, form.value_openers))})"
    ending = re.compile(f"{pattern_of(form.next_key)}{key}|{pattern_of(form.closer)}")
    # Only the template's own blanks around a value are dropped, as code begins with its own.
    opener = "".join(form.value_openers[:1])
    lead = opener[len(opener.rstrip()) :]
    trail = form.closer[: -len(form.closer.lstrip())]
    arguments = {}
    found = _match(pattern_of(form.first_key) + key, text, name.end())
    while found["key"]:
        following = ending.search(text, found.end())
        if not following:
            raise ValueError
        value = text[found.end() : following.start()]
        arguments[found["key"]] = value.removeprefix(lead).removesuffix(trail)
        found = following
    return [ToolCall(name[0], arguments)], found.end()


_READERS = {
    "object": _read_objects,
    "json": _read_json,
    "python": _read_python,
    "pairs": _read_pairs,
}
