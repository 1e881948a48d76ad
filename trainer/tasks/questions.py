"""From a row to all that the model is asked. Every function raises `ValueError` with the cause."""

import json
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from trainer.config import SourceConfig
from trainer.tasks.cells import Cells, cell, column_of, first_cell, prose, text_of
from trainer.tasks.choices import is_choice_column
from trainer.tasks.code_tests import decoded
from trainer.tasks.problem import ChatMessage, Problem
from trainer.tasks.rows import Prompts, column_name

_PROMPTS = ("prompt", "question", "problem", "messages")
_RARER = ("question_content", "conversations", "instruction", "query", "text", "description")
# Whoever made such a column has already put into it all that the model is to see.
_FINISHED = ("prompt", "messages", "conversations")
_PASSAGES = ("body", "context", "passage", "paragraph", "article", "story")
_SYSTEM = ("system", "system_prompt")
_PARTS = (*_PASSAGES, *_SYSTEM, "question", "instruction", "input", "starter_code")
_LOOK_ALIKES = {*_PARTS, "hint", "table", "image", "images", "figure", "diagram"}
_ROLES = {"human": "user", "gpt": "assistant"}


def prompt_columns(source: SourceConfig) -> Prompts:
    return [[column_name(source.prompt_column)]] if source.prompt_column else [_PROMPTS, _RARER]


def prompt_column(cells: Cells, source: SourceConfig) -> str:
    names = (column_name(source.prompt_column),) if source.prompt_column else _PROMPTS + _RARER
    return column_of(cells, names, "prompt_column")


def as_messages(value: Any) -> Any:
    """A table can hold a list of messages only as text."""
    looks_so = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)""", value)
    return decoded(value) if looks_so else value


def asked(cells: Cells, source: SourceConfig, more: list[str]) -> Problem:
    """A problem with no answer yet. `more` follows the question, unless it is there already."""
    name = prompt_column(cells, source)
    *history, last = turns_in(cells, name, source.chat is not False, bool(source.verbatim))
    opening = ""
    if last.role == "assistant" and history and (name == "prompt" or source.prompt_column):
        opening = last.content
        last = history.pop()
    if last.role not in ("user", "tool"):
        raise ValueError(
            f"the last message of {name!r} is the {last.role}'s, and must be the user's; "
            f"if it begins the reply, say so with prompt_column = {name!r}"
        )
    if not last.content.strip():
        raise ValueError(f"the last message of {name!r} is empty")
    asker = ChatMessage(last.role, "", last.more)
    if source.verbatim:
        return styled(
            Problem(last.content, "", "", opening, history=(*history,), asker=asker), source
        )
    is_open = name in (*_PROMPTS, *_RARER) and name not in _FINISHED
    has_passage = is_open and first_cell(cells, _PASSAGES) is not None
    before = [prose(cell(cells, each)) for each in _PASSAGES] if has_passage else []
    after = [prose(cell(cells, "input")), *more] if name == "instruction" else more
    whole = "\n".join(turn.content for turn in (*history, last))
    before = [each for each in before if each not in whole]
    after = [each for each in after if each not in whole]
    question = "\n\n".join([*before, last.content, *after])
    system = prose(first_cell(cells, _SYSTEM))
    if system and not _has_system(history):
        history.insert(0, ChatMessage("system", system))
    problem = Problem(
        question, "", "", opening, history=(*history,), asker=asker, options=_options(cells)
    )
    return styled(problem, source)


def _options(cells: Cells) -> str:
    if first_cell(cells, ("chat_template_kwargs", "tools")) is None:
        return "{}"
    options = decoded(cell(cells, "chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ValueError("chat_template_kwargs must hold an object")
    tools = decoded(cell(cells, "tools")) or None
    return json.dumps(_without_nulls(options | ({"tools": tools} if tools else {})), default=str)


def styled(problem: Problem, source: SourceConfig) -> Problem:
    """The problem with what the config says of every prompt, unless its row says otherwise."""
    if not source.later_keys:
        return problem
    history = problem.history
    if source.system is not None and not _has_system(history):
        history = (ChatMessage("system", source.system), *history)
    options = (source.template or {}) | ({"tools": source.tools} if source.tools else {})
    return replace(
        problem,
        history=history,
        chat=problem.chat if source.chat is None else source.chat,
        opening=problem.opening or source.opening or "",
        options=json.dumps(options | json.loads(problem.options), default=str),
    )


def unused_columns(
    cells: Cells, source: SourceConfig, problem: Problem, has_choices: bool
) -> list[str]:
    """The columns that look like a part of the question, and are not in the prompt."""
    alike = [name for name in _look_alikes(tuple(cells)) if cells[name]]
    if not alike or source.verbatim:
        return []
    whole = "\n".join((*(turn.content for turn in problem.history), problem.question))
    used = {prompt_column(cells, source)}
    used |= {column_name(name) for name in alike if has_choices and _holds_choices(name)}
    return [n for n in alike if column_name(n) not in used and prose(cells[n]) not in whole]


@lru_cache(256)
def _look_alikes(columns: tuple[str, ...]) -> list[str]:
    return [name for name in columns if column_name(name) in _LOOK_ALIKES or _holds_choices(name)]


def _holds_choices(name: str) -> bool:
    return column_name(name) in ("choices", "options") or is_choice_column(name)


def turns_in(
    cells: Cells, name: str, strips: bool = True, is_verbatim: bool = False
) -> list[ChatMessage]:
    value = cell(cells, name)
    if is_verbatim and isinstance(value, str):
        return [ChatMessage("user", value)]
    is_sharegpt = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']from""", value)
    value = decoded(value) if is_sharegpt else as_messages(value)
    if not isinstance(value, list):
        text = text_of(value, name)
        return [ChatMessage("user", value if isinstance(value, str) and not strips else text)]
    if not value or not all(isinstance(m, dict) and first_cell(m, ("role", "from")) for m in value):
        raise ValueError(f"{name!r} must be text, or a list of messages with role and content")
    return [_turn(message, message is value[-1], is_verbatim) for message in value]


def _turn(message: Cells, is_last: bool, is_verbatim: bool) -> ChatMessage:
    role = str(first_cell(message, ("role", "from")))
    role = _ROLES.get(role, role)
    content = first_cell(message, ("content", "value")) or ""
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise ValueError("a message has a part that is not text, such as an image")
        content = "".join(part["text"] for part in content)
    # The space at the end of a reply that is begun decides its next token.
    keeps_blanks = is_verbatim or (is_last and role == "assistant")
    is_kept = content == "" or (keeps_blanks and isinstance(content, str))
    more = {k: v for k, v in message.items() if k not in ("role", "from", "content", "value")}
    text = content if is_kept else text_of(content, "content")
    return ChatMessage(role, text, json.dumps(_without_nulls(more), default=str))


def _has_system(history: tuple[ChatMessage, ...] | list[ChatMessage]) -> bool:
    return any(turn.role == "system" for turn in history)


def _without_nulls(value: Any) -> Any:
    """A Parquet file gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
