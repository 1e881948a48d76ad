"""How a chat template frames the turns of an episode, found by rendering made-up ones."""

import json
from typing import Any, NamedTuple

from jinja2 import TemplateError

from node.episodes.calls import FORMATS, USUAL_FORMAT, calls_in, written
from node.errors import UserError
from node.protocol.episodes import Frame
from node.runtime.terminal.logs import warn_once

# No template has these characters, and none changes them.
_QUESTION, _REPLY, _FIRST, _SECOND, _ESCAPED = "\ue000", "\ue001", "\ue002", "\ue003", '\ue004"'
_TOOL, _CALL_ID = "made_up_tool", "abcdefghi"
_ARGUMENTS = {"one": "a b", "two": "c"}


class Framing(NamedTuple):
    """`instructions` go before the question, where the template cannot show the tools itself."""

    said: Frame
    results: Frame
    calls: str = ""
    instructions: str = ""
    #: Whether the template begins each reply with the model's thinking.
    thinks: bool = False


def framing_of(
    tokenizer: Any, chat: bool, options_json: str, tools_json: str, opening: str
) -> Framing:
    """`opening` begins each reply."""

    def frame(before: str, between: str, after: str, escapes: bool = False) -> Frame:
        parts = (before, between, after + opening)
        ids = (tokenizer.backend_tokenizer.encode(p, add_special_tokens=False).ids for p in parts)
        first, middle, last = map(tuple, ids)
        return Frame(first, middle, last, escapes)

    tools, options = json.loads(tools_json), json.loads(options_json)
    has_template, before, after = chat and tokenizer.chat_template, "", ""
    if has_template:
        before, after = _around_text(tokenizer, options)
    said, thinks = frame(before, "\n", after), after.rstrip().endswith("<think>")
    if not tools:
        return Framing(said, Frame(), thinks=thinks)
    if has_template and (own := _own_format(tokenizer, options | {"tools": tools})):
        return Framing(said, frame(*own[1:]), own[0], thinks=thinks)
    warn_once("the model has no format of tool calls that is known here, so the prompts teach one")
    return Framing(said, said, USUAL_FORMAT, _instructions(tools), thinks)


def _render(tokenizer: Any, options: dict[str, Any], *messages: dict[str, Any]) -> str:
    chat = [{"role": "user", "content": _QUESTION}, *messages]
    text = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, **options
    )
    return str(text)


def _around_text(tokenizer: Any, options: dict[str, Any]) -> tuple[str, str]:
    turns = ({"role": "assistant", "content": _REPLY}, {"role": "user", "content": _FIRST})
    try:
        _, rest = _render(tokenizer, options, *turns).split(_REPLY)
        before, after = rest.split(_FIRST)
    except (TemplateError, TypeError, ValueError) as error:
        raise UserError(f"the model's chat template refuses a second turn: {error}") from error
    return before.lstrip(), after


def _own_format(tokenizer: Any, options: dict[str, Any]) -> tuple[str, str, str, str, bool] | None:
    """Its name, the text before, between and after results, and whether they are escaped."""
    call = {
        "type": "function",
        "id": _CALL_ID,
        "function": {"name": _TOOL, "arguments": _ARGUMENTS},
    }
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    results = [
        {"role": "tool", "name": _TOOL, "tool_call_id": _CALL_ID, "content": content}
        for content in (_FIRST, _SECOND + _ESCAPED + _SECOND)
    ]
    try:
        prompt = _render(tokenizer, options)
        start, rest = _render(tokenizer, options, calling, *results).split(_FIRST)
        between, escaped, after = rest.split(_SECOND)
    except (TemplateError, TypeError, ValueError):
        return None
    if options["tools"][0]["function"]["name"] not in prompt:
        return None
    turn = start.rpartition(_QUESTION)[2].removeprefix(prompt.rpartition(_QUESTION)[2])
    for name, (_, closer) in FORMATS.items():
        text, _, before = turn.rpartition(closer)
        found = [(each.name, each.arguments) for each in calls_in(text + closer, name)]
        is_plain = not any(mark in before + between for mark in (_TOOL, _CALL_ID))
        if found == [(_TOOL, _ARGUMENTS)] and is_plain:
            return name, before.lstrip(), between, after, escaped != _ESCAPED
    return None


def _instructions(tools: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
    example = written("NAME", {"PARAMETER": "VALUE"})
    return f"You can use these tools:\n{listed}\nTo call one, write:\n{example}\n\n"
