"""How a chat template frames the later turns of an episode."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace as with_fields
from typing import Any, NamedTuple

from msgspec.structs import replace

from node.environments.marks import TAG
from node.environments.tool_calls import USUAL_FORMAT, written
from node.errors import UserError
from node.protocol.chat import CallFormat, Frame, Thinking
from node.runtime.logs import warn_once
from trainer.tasks.chat.calls import calls_of, written_call
from trainer.tasks.chat.template import (
    REPLY,
    ChatTemplate,
    TemplateRefuses,
    assistant,
    user,
    with_handling,
)

_SAID = "\ue005"
_PLAIN = Frame(between="\n")
_EXAMPLE_TOOL = "NAME"
_EXAMPLE_ARGUMENTS = {"PARAMETER": "VALUE"}


class Framing(NamedTuple):
    """The frames of an episode's later turns, and the format of its tool calls.

    `template` has the tools among its options, or else `instructions` precede the question.
    """

    template: ChatTemplate | None
    user_turn: Frame
    tool_turn: Frame = Frame()
    call_format: CallFormat | None = None
    instructions: str = ""
    #: The most calls that the template can write in a turn, up to 2. With 0, it has no format.
    own_calls: int = 0
    #: The texts with which it ends a turn that has them.
    ends: Collection[str] = ()


def framing_of(
    template: ChatTemplate | None,
    tools: Sequence[dict[str, Any]],
    marks: Thinking,
    ends: Collection[str],
    has_user_turns: bool,
) -> Framing:
    """Study the template. With none, turns are plain text. `ends` are the stop tokens' texts."""
    if template and tools:
        with_tools = with_fields(template, options={**template.options, "tools": tools})
        # A template may close an earlier turn with a token that only its last turn lacks.
        closers = TAG.findall(_user_turn(template, is_needed=False).before)[:1]
        ends = {*ends, *(each for each in closers if each != marks.closer)}
        if calls := calls_of(with_tools, marks, ends):
            instructions = ""
            if tools[0]["function"]["name"] in with_tools.render([user("?")]):
                template = with_tools
            else:
                example = written_call(template, marks, ends, _EXAMPLE_TOOL, _EXAMPLE_ARGUMENTS)
                instructions = _instructions(tools, example)
            said = _user_turn(template, has_user_turns)
            most = 2 if calls.several else 1
            return Framing(template, said, calls.results, calls.format, instructions, most, ends)
    said = _user_turn(template, has_user_turns or bool(tools)) if template else _PLAIN
    if not tools:
        return Framing(template, said)
    warn_once("the model's chat template has no format of tool calls, so the prompts teach one")
    example = written(_EXAMPLE_TOOL, _EXAMPLE_ARGUMENTS)
    return Framing(template, said, said, USUAL_FORMAT, _instructions(tools, example))


def _user_turn(template: ChatTemplate, is_needed: bool) -> Frame:
    def render(text: str) -> str:
        return template.after_question(assistant(REPLY), user(text)).rpartition(REPLY)[2]

    try:
        text = render(_SAID)
        if _SAID not in text:
            raise TemplateRefuses("the model's chat template leaves it out")
    except TemplateRefuses as error:
        if is_needed:
            raise UserError(f"this run has a second turn, and {error}") from error
        return _PLAIN
    before, _, after = text.partition(_SAID)
    return with_handling(replace(_PLAIN, before=before, after=after), render)


def _instructions(tools: Sequence[dict[str, Any]], example: str) -> str:
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
    return f"You can use these tools:\n{listed}\nTo call one, write:\n{example}\n\n"
