"""A model's chat template, and the made-up messages with which it is studied."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from node.environments.marks import pieces_of
from node.environments.replies import Message
from node.errors import UserError
from node.protocol.chat import Frame

# No template has these characters, and none changes them.
QUESTION = "\ue001"
REPLY = "\ue002"
THOUGHT = "\ue003"
SYSTEM = "\ue004"
_INNER = "\ue007"
#: Mistral's templates take only an id of nine letters or digits.
CALL_ID = "madeupid"
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")


class TemplateRefuses(UserError):
    """The template has raised an error for a conversation."""


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(
    content: str, thought: str = "", calls: Sequence[tuple[str, Mapping[str, Any]]] = ()
) -> Message:
    """Its thinking stands under each of the keys that templates read it from."""
    message: Message = {"role": "assistant", "content": content}
    if thought:
        message |= dict.fromkeys(_THINKING_KEYS, thought)
    if calls:
        functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
        message["tool_calls"] = [
            {"type": "function", "id": f"{CALL_ID}{number}", "function": function}
            for number, function in enumerate(functions)
        ]
    return message


def results(*named: tuple[str, str]) -> list[Message]:
    """For the calls of an `assistant`, each a tool's name and its text."""
    return [
        {"role": "tool", "name": name, "tool_call_id": f"{CALL_ID}{number}", "content": text}
        for number, (name, text) in enumerate(named)
    ]


def common_start(texts: Iterable[str]) -> str:
    """What they all begin with. It never ends within a tag or a word."""
    return "".join(_shared([pieces_of(each) for each in texts]))


def common_end(texts: Iterable[str]) -> str:
    """What they all end with. It never begins within a tag or a word."""
    return "".join(reversed(_shared([pieces_of(each)[::-1] for each in texts])))


def _shared(lists: list[list[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [each[0] for each in takewhile(lambda column: len({*column}) == 1, columns)]


def with_handling(frame: Frame, render: Callable[[str], str]) -> Frame:
    """The frame with what the template does to a text, which `render` puts in a conversation."""
    text = render(f' {_INNER}"{_INNER} ')
    start, quote, end = text.split(_INNER) if text.count(_INNER) == 2 else (" ", '"', " ")
    plain_start, _, plain_end = render(_INNER).partition(_INNER)
    return replace(frame, escapes=quote != '"', trims=(start == plain_start, end == plain_end))


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template, with its `options`, and with `now` for the date and the time.

    A conversation that is made up begins with the `history`.
    """

    tokenizer: Any
    now: datetime = field(default_factory=datetime.now)
    options: Mapping[str, Any] = field(default_factory=dict)
    history: Sequence[Message] = ()

    @property
    def source(self) -> str:
        """Of all its variants. Empty if the model has no template."""
        source = self.tokenizer.chat_template or ""
        return "\n".join(source.values()) if isinstance(source, dict) else str(source)

    @property
    def is_dated(self) -> bool:
        return "strftime_now" in self.source

    def render(self, messages: Sequence[Message], prompts: bool = True) -> str:
        """Their text, with `prompts` up to where the model writes. Raises `TemplateRefuses`."""
        messages = [*map(_in_parts, messages)] if self._wants_parts else messages
        try:
            return self._apply(messages, prompts)
        except TemplateRefuses:
            if not any("tool_calls" in each for each in messages):
                raise
            return self._apply([*map(_with_json_arguments, messages)], prompts)

    def after_question(self, *messages: Message, prompts: bool = True) -> str:
        """All that follows a made-up question, when these messages do."""
        text = self.render([*self.history, user(QUESTION), *messages], prompts)
        if QUESTION not in text:
            raise TemplateRefuses("the model's chat template leaves out the user's message")
        return text.rpartition(QUESTION)[2]

    @cached_property
    def header(self) -> str:
        """What stands between a question and the model's turn, whatever that turn holds."""
        texts = [self.after_question()]
        for turns in (
            [assistant(REPLY)],
            [assistant(REPLY, THOUGHT)],
            [assistant(REPLY), user("?")],
        ):
            with suppress(TemplateRefuses):
                texts.append(self.after_question(*turns, prompts=False))
        return common_start(texts)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether it reads a message's content only as a list of parts, as for images."""

        def shows(message: Message) -> bool:
            with suppress(TemplateRefuses):
                return QUESTION in self._apply([message], prompts=True)
            return False

        return not shows(user(QUESTION)) and shows(_in_parts(user(QUESTION)))

    @cached_property
    def _variant(self) -> str:
        """The source for these options, with the date written in: transformers takes no clock."""
        source = self.tokenizer.get_chat_template(tools=self.options.get("tools"))
        return _CLOCK.sub(lambda call: json.dumps(self.now.strftime(call[2])), source)

    def _apply(self, messages: Sequence[Message], prompts: bool) -> str:
        try:
            options = {"chat_template": self._variant, **self.options}
            text = self.tokenizer.apply_chat_template(
                [*messages], tokenize=False, add_generation_prompt=prompts, **options
            )
        except Exception as error:  # A template may raise anything.
            cause = f"the model's chat template refuses the conversation: {error}"
            raise TemplateRefuses(cause) from error
        return str(text)


def _in_parts(message: Message) -> Message:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": parts}


def _with_json_arguments(message: Message) -> Message:
    """DeepSeek's templates take them as OpenAI's interface has them."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            call = call | {"function": function | {"arguments": arguments}}
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message
