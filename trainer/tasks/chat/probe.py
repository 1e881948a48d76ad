"""Puts a made-up conversation through a run's own path, and compares it with the template's.

An episode only grows, so the model's own turns stay as it wrote them, although a template may drop
their thinking later. Every other token must be the template's. Each function raises `UserError`.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from node.environments.chat_codec import ChatCodec, Tokens
from node.environments.env import EnvResponse
from node.environments.replies import Message, ModelReply, read_reply
from node.environments.tool_calls import ToolCall
from node.errors import UserError
from node.protocol.chat import Thinking, Tool
from node.protocol.episodes import Episode
from node.protocol.tasks import Task
from node.rewards.answers import after_thinking
from node.rewards.thinking import answer_in
from node.runtime.excerpts import from_first_difference
from trainer.tasks.chat.calls import end_of_calls
from trainer.tasks.chat.template import (
    SYSTEM,
    ChatTemplate,
    TemplateRefuses,
    assistant,
    results,
    user,
)

_QUESTION = "Probing? Yes"
_THOUGHT = "Let me ponder that"
#: What the environment adds. Each holds what templates and tokenizers treat in their own ways.
ADDED = ' Say "so",\nthen go on.\n'
_SAID = ('Once "more".\n', " \u00e9t\u00e9 \\ 12")
_ARGUMENTS = {"count": 3, "digits": "7", "exact": True, "items": [1, 2], "text": "a b"}
_TYPES = ("integer", "string", "boolean", "array", "string")
_PARAMETERS = tuple((name, (kind,)) for name, kind in zip(_ARGUMENTS, _TYPES, strict=True))
_TOOLS = ("probe_one", "probe_two")


def probe_roles(template: ChatTemplate, messages: Sequence[Message]) -> None:
    """Many templates pass over a role that they do not know, and say nothing."""
    marked = [each | {"content": f"{SYSTEM}{n}{SYSTEM}"} for n, each in enumerate(messages)]
    text = template.render(marked)
    for message in marked:
        if message["role"] != "assistant" and message["content"] not in text:
            raise TemplateRefuses(
                f"the model's chat template leaves out a message with the role {message['role']!r}"
            )


def probe_thinking(template: ChatTemplate, marks: Thinking, hidden: Collection[int]) -> None:
    """A grader, which does not see the `hidden` tokens, must get the answer alone."""
    tokenizer = template.tokenizer.backend_tokenizer
    with suppress(TemplateRefuses):
        text = template.after_question(assistant("Certainly", _THOUGHT), prompts=False)
        tokens = tokenizer.encode(text, add_special_tokens=False).ids
        seen = tokenizer.decode([t for t in tokens if t not in hidden], skip_special_tokens=False)
        answer = after_thinking(answer_in(seen, marks))
        if _THOUGHT in seen and (_THOUGHT in answer or "Certainly" not in answer):
            raise UserError(
                "the model's chat template has no marks by which a grader could tell its thinking "
                f"from its answer, in {text!r:.200}"
            )


def probe_prompt(chat_codec: ChatCodec, task: Task, expected: Tokens) -> None:
    """The prompt must be `expected`, which is the template's for a question and then `ADDED`."""
    _compare(
        chat_codec,
        "an environment's addition to the question",
        chat_codec.prompt(task, ADDED),
        expected,
    )


def probe_user_turns(template: ChatTemplate, chat_codec: ChatCodec, episode: Episode) -> None:
    messages = [*template.history, user(_QUESTION)]
    for number, said in enumerate(_SAID):
        reply = f"Reply {'xy'[number]}z"
        text = _extended(template, messages, [assistant(reply), user(said)])
        end = text.rindex(reply) + len(reply)
        _compare_ends(template, chat_codec, episode, text, end, read_reply(reply, episode), [said])


def probe_tool_turns(
    template: ChatTemplate,
    chat_codec: ChatCodec,
    episode: Episode,
    ends: Collection[str],
    most: int,
) -> None:
    """First one call, and then the `most` that the template can write in a turn."""
    episode = replace(episode, tools=tuple(Tool(name, _PARAMETERS) for name in _TOOLS))
    messages = [*template.history, user(_QUESTION)]
    for number, count in enumerate((1, most)):
        calls = [(name, _ARGUMENTS) for name in _TOOLS[:count]]
        reply = _read_calls(template, chat_codec, episode, ends, calls)
        label = f"Result{number}"
        texts = [f" {label} {each}" for each in _SAID[:count]]
        answers = results(*zip(_TOOLS, texts, strict=False))
        text = _extended(template, messages, [assistant("", calls=calls), *answers])
        turn = text[: text.index(label)]
        start = turn.rindex("count")
        end = start + end_of_calls(turn[start:], ends)
        _compare_ends(template, chat_codec, episode, text, end, reply, texts)


def _read_calls(
    template: ChatTemplate,
    chat_codec: ChatCodec,
    episode: Episode,
    ends: Collection[str],
    calls: Sequence[tuple[str, dict[str, Any]]],
) -> ModelReply:
    """Read these calls back as the template writes them, after some thinking."""
    marks = chat_codec.sampling.thinking_marks
    answers = results(*((name, "?") for name, _ in calls))
    text = template.after_question(assistant("", _THOUGHT, calls), *answers)
    turn = text.removeprefix(template.header)
    turn = turn[: end_of_calls(turn, ends)]
    if _THOUGHT in turn and marks.opener not in turn:  # The header has it.
        turn = marks.opener + turn
    reply = read_reply(turn, episode, marks)
    if reply.calls != [ToolCall(name, arguments) for name, arguments in calls] or reply.content:
        raise UserError(
            f"the model's chat template writes a tool call as {turn!r:.300}, which an episode "
            "would misread; use a model or a template with another format"
        )
    return reply


def _extended(template: ChatTemplate, messages: list[Message], more: Sequence[Message]) -> str:
    """Adds to the messages, and renders them. Nothing up to the end of the last may change."""
    prompt = template.render(messages)
    last = messages[-1]["content"].split()[0]
    messages += more
    text = template.render(messages)
    if not text.startswith(prompt[: prompt.rfind(last) + len(last)]):
        before, after = from_first_difference(prompt, text)
        raise UserError(
            "the model's chat template changes earlier messages when a turn is added, and an "
            f"episode can only grow: {before} becomes {after}"
        )
    return text


def _compare_ends(
    template: ChatTemplate,
    chat_codec: ChatCodec,
    episode: Episode,
    text: str,
    end: int,
    reply: ModelReply,
    said: Sequence[str],
) -> None:
    """All of `text` after the `end` of the model's words must be our observation."""
    found = template.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    count = sum(start < end for start, _ in found.offsets)
    answer = EnvResponse((*said,), are_results=bool(reply.calls))
    ours = chat_codec.observation(episode, found.ids[count - 1], reply, answer)
    what = "a tool's result" if reply.calls else "a later turn"
    _compare(chat_codec, what, ours, tuple(found.ids[count:]))


def _compare(chat_codec: ChatCodec, what: str, ours: Tokens, theirs: Tokens) -> None:
    if ours != theirs:
        texts = ("|".join(chat_codec.spelled([token]) for token in each) for each in (ours, theirs))
        one, other = from_first_difference(*texts)
        raise UserError(
            f"an episode cannot follow the model's chat template: {what} would have the tokens "
            f"{one}, where the template gives {other}"
        )
