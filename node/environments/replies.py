"""What the model wrote in one turn, taken apart."""

import re
from typing import Any, NamedTuple

from node.environments.arguments import typed
from node.environments.marks import TAG
from node.environments.tool_calls import ToolCall, opener_pattern, split_calls
from node.protocol.chat import THINK, Thinking
from node.protocol.episodes import Episode
from node.rewards.answers import after_thinking
from node.rewards.thinking import answer_in, split_thinking, without_headers

Message = dict[str, Any]
_CHANNEL = re.compile(rf"(?:{TAG.pattern})\w{{0,32}}\s?\Z")


class ModelReply(NamedTuple):
    """One turn of the model's.

    `text` is the whole, and `answer` is what a built-in grader would read of it. `content` has
    neither the thinking nor the calls.
    """

    text: str
    answer: str
    content: str
    thinking: str
    calls: list[ToolCall]

    def as_message(self) -> Message:
        """As TRL gives it to a reward function. A call that cannot be read has no name."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.calls:
            functions = ({"name": each.name, "arguments": each.arguments} for each in self.calls)
            message["tool_calls"] = [{"type": "function", "function": each} for each in functions]
        return message


def read_reply(text: str, episode: Episode, marks: Thinking = THINK) -> ModelReply:
    """Take a reply apart. Calls within the thinking are passed over."""
    calls: list[ToolCall] = []
    if form := episode.call_format:
        thinking, before, after = split_thinking(text, marks, opener_pattern(form))
        after, untyped = split_calls(after, form)
        calls = [_typed(each, episode, form.syntax == "pairs") for each in untyped]
    else:
        thinking, before, after = split_thinking(text, marks)
    content = without_headers(before + after, marks)
    if calls and marks.headers:  # The model may name the channel of a call before its opener.
        content = _CHANNEL.sub("", content)
    answer = after_thinking(answer_in(text, marks))
    if content != text or episode.call_format:
        content = content.strip()
    return ModelReply(text, answer, content, thinking.strip(), calls)


def _typed(call: ToolCall, episode: Episode, are_texts: bool) -> ToolCall:
    types = dict(next((each.parameters for each in episode.tools if each.name == call.name), ()))
    pairs = call.arguments.items()
    return call._replace(arguments={k: typed(v, types.get(k, ()), are_texts) for k, v in pairs})
