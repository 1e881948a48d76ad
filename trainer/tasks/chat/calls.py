"""The format of a model's tool calls and of their results, from how its template writes them."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from node.environments.marks import TAG
from node.errors import UserError
from node.protocol.chat import LAST_TOOL_NAME, TOOL_NAME, CallFormat, Frame, Thinking
from trainer.tasks.chat.template import (
    CALL_ID,
    ChatTemplate,
    TemplateRefuses,
    assistant,
    common_end,
    common_start,
    results,
    with_handling,
)

_TOOL = "made_up_tool"
_OTHER_TOOL = "another_made_up"
# Some templates sort the keys.
_ARGUMENTS = {"key_one": "first value", "key_two": "second value"}
_NUMBER = 987654
_RESULT = "\ue005"
_OTHER_RESULT = "\ue006"


class Calls(NamedTuple):
    """How a template writes calls and their results, and whether a turn may have `several`."""

    format: CallFormat
    results: Frame
    several: bool


class _Written(NamedTuple):
    """A turn with calls: the model's text, and what follows from its stop token on."""

    turn: str
    rest: str


def calls_of(template: ChatTemplate, marks: Thinking, ends: Collection[str]) -> Calls | None:
    """Its format, or None if it shows no calls or no results. `ends` are texts that end a turn."""
    try:
        shown = template.after_question(
            assistant("", calls=[(_TOOL, _ARGUMENTS)]), *results((_TOOL, _RESULT))
        )
    except TemplateRefuses:
        return None
    if not all(each in shown for each in (_TOOL, _RESULT, *_ARGUMENTS, *_ARGUMENTS.values())):
        return None
    if CALL_ID in shown:
        raise _unfollowed("gives each call an id", shown)

    def write(*calls: tuple[str, Mapping[str, Any]]) -> _Written:
        return _write(template, marks, ends, *calls)

    one = write((_TOOL, _ARGUMENTS))
    two = None
    with suppress(TemplateRefuses):
        two = write((_TOOL, _ARGUMENTS), (_OTHER_TOOL, _ARGUMENTS))
    several = two if two and _OTHER_TOOL in two.turn else None
    bare = write((_TOOL, {}))
    numeric = write((_TOOL, dict.fromkeys(_ARGUMENTS, _NUMBER)))
    form = _format(template, one.turn, several and several.turn, bare.turn, numeric.turn)
    return Calls(form, _results(template, one, several), bool(several))


def written_call(
    template: ChatTemplate,
    marks: Thinking,
    ends: Collection[str],
    name: str,
    arguments: Mapping[str, Any],
) -> str:
    """A call as the model would write it."""
    return _write(template, marks, ends, (name, arguments)).turn.strip()


def end_of_calls(text: str, ends: Collection[str]) -> int:
    """Where the model stops, in a text from the start of its turn up to the first result."""
    places = [text.find(each) for each in ends if each in text]
    if not places:
        raise UserError(
            f"the chat template puts none of the model's stop tokens after a tool call, in "
            f"{text[-120:]!r}; add the one that ends a call to eos_token_id in "
            "generation_config.json"
        )
    return min(places)


def _write(
    template: ChatTemplate,
    marks: Thinking,
    ends: Collection[str],
    *calls: tuple[str, Mapping[str, Any]],
) -> _Written:
    answers = zip((name for name, _ in calls), (_RESULT, _OTHER_RESULT), strict=False)
    text = template.after_question(assistant("", calls=calls), *results(*answers))
    text = text.removeprefix(template.header)
    end = end_of_calls(text.partition(_RESULT)[0], ends)
    turn = text[:end]
    start = turn[: turn.find(calls[0][0])]
    if marks.closer in start:  # Thinking that is empty.
        turn = turn[start.rindex(marks.closer) + len(marks.closer) :]
    return _Written(turn, text[end:])


def _format(
    template: ChatTemplate, one: str, two: str | None, bare: str, numeric: str
) -> CallFormat:
    """From turns with one call, with two, with no arguments, and with numbers for them."""
    form, start, end = _syntax(one, _TOOL)
    first = opener = _with_any_name(one[:start])
    last = closer = one[end:]
    separator = between = ""
    if two:
        _, second, _ = _syntax(two[end:], _OTHER_TOOL)
        between = _with_any_name(two[end : end + second])
        closer = common_start([between, last])
        opener = common_end([first, between.removeprefix(closer)])
        if form.syntax == "python" or not (opener.strip() or closer.strip()):
            opener = first
            closer = last
            separator = between
    # The prompt has already written the header of the turn's first message.
    if tags := TAG.findall(template.header):
        opener = opener.removeprefix(tags[-1])
    others = [first.removesuffix(opener), last.removeprefix(closer)]
    others.append("" if separator else between.removeprefix(closer).removesuffix(opener))
    wrappers = sorted({each.strip() for each in others if TAG.search(each)}, key=len, reverse=True)
    form = replace(form, opener=opener, closer=closer, separator=separator, wrappers=(*wrappers,))
    if form.syntax != "pairs":
        return form
    for_numbers = numeric.partition("key_one")[2].partition(str(_NUMBER))[0]
    return replace(
        form,
        value_openers=tuple(dict.fromkeys((*form.value_openers, for_numbers))),
        bare_closer=bare.rpartition(_TOOL)[2].removesuffix(last.removeprefix(closer)),
    )


def _syntax(text: str, name: str) -> tuple[CallFormat, int, int]:
    """That of the first call in a text, with the places at which its opener and its values end."""
    objects = [*_objects_in(text)]
    for value, start, end in objects:
        if value.get("name") == name and _ARGUMENTS in value.values():
            return CallFormat("object", "", ""), start, end
    (one, first), (two, second) = _ARGUMENTS.items()
    pattern = rf"(?s)({name})((?:(?!{name}).)*?){one}(.*?){first}(.*?){two}(.*?){second}"
    found = re.search(pattern, text)
    if not found:
        raise _unfollowed("writes calls in an order that is not known here", text)
    _, first_key, value_opener, next_key, _ = found.groups()
    start, end = found.span()
    for value, _, object_end in objects:
        if value == _ARGUMENTS:
            return CallFormat("json", "", ""), start, object_end
    if first_key == "(" and value_opener.startswith("="):
        return CallFormat("python", "", ""), start, text.index(")", end) + 1
    quote = value_opener.removeprefix(":").strip()
    if first_key.endswith("{") and text.startswith(f"{quote}}}", end):
        return CallFormat("json", "", "", quote=quote), start, end + len(quote) + 1
    form = CallFormat(
        "pairs", "", "", first_key=first_key, value_openers=(value_opener,), next_key=next_key
    )
    return form, start, end


def _objects_in(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield value, brace.start(), end


def _results(template: ChatTemplate, one: _Written, two: _Written | None) -> Frame:
    """Where a template has room for one call only, further results are framed as it would."""
    before, _, after = one.rest.partition(_RESULT)
    if two:
        between = two.rest.partition(_RESULT)[2].partition(_OTHER_RESULT)[0]
        between = between.replace(_TOOL, LAST_TOOL_NAME).replace(_OTHER_TOOL, TOOL_NAME)
    else:
        between = "\n"
        with suppress(TemplateRefuses):
            answers = results((_TOOL, _RESULT), (_TOOL, _OTHER_RESULT))
            text = template.after_question(assistant("", calls=[(_TOOL, _ARGUMENTS)]), *answers)
            between = _with_any_name(text.partition(_RESULT)[2].partition(_OTHER_RESULT)[0])
    frame = Frame(_with_any_name(before), between, after.replace(_TOOL, LAST_TOOL_NAME))
    calling = assistant("", calls=[(_TOOL, _ARGUMENTS)])
    return with_handling(
        frame, lambda text: template.after_question(calling, *results((_TOOL, text)))
    )


def _with_any_name(text: str) -> str:
    return text.replace(_TOOL, TOOL_NAME).replace(_OTHER_TOOL, TOOL_NAME)


def _unfollowed(what: str, text: str) -> UserError:
    shown = text.replace(_RESULT, "RESULT")
    return UserError(
        f"the model's chat template {what}, which an episode cannot follow: {shown!r:.300}; "
        "use a model or a template with another format of tool calls"
    )
