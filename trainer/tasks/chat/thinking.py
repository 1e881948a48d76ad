"""The marks of a model's thinking, and the token that ends its turn."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import permutations

import msgspec

from node.environments.marks import TAG
from node.errors import UserError
from node.protocol.chat import THINK, Thinking
from trainer.tasks.chat.template import (
    REPLY,
    THOUGHT,
    ChatTemplate,
    TemplateRefuses,
    assistant,
    results,
    user,
)

_SWITCHED_ON = {"enable_thinking": True, "thinking": True}
# Each pair of them is rendered once.
_MAX_TAGS = 24


def thinking_of(template: ChatTemplate) -> Thinking:
    """The usual marks, unless the template or the tokenizer shows others."""
    marks = next(_candidates(template), THINK)
    if marks.closer == THINK.closer:
        return THINK
    try:
        return msgspec.convert(msgspec.to_builtins(marks), Thinking)
    except msgspec.ValidationError:
        raise UserError(
            f"the chat template puts thinking between {marks.opener!r:.80} and "
            f"{marks.closer!r:.80}, which are too long or too short to be marks"
        ) from None


def visible_tokens(template: ChatTemplate, marks: Thinking) -> set[int]:
    """The special tokens in the marks. Decoding would drop them, and leave the thinking."""
    texts = (marks.opener, marks.closer, *marks.headers, THINK.opener, THINK.closer)
    added = template.tokenizer.backend_tokenizer.get_added_tokens_decoder()
    specials = {number: each.content for number, each in added.items() if each.special}
    return {n for n, content in specials.items() if any(content in text for text in texts)}


def turn_end(template: ChatTemplate, marks: Thinking) -> int | None:
    """The token with which the template ends the model's turn, if it has one for that."""
    if not template.source:
        return None
    tokenizer = template.tokenizer
    added = tokenizer.added_tokens_decoder
    # In some templates only the next turn ends a reply. Others mark the last reply in its own way.
    for turns in ([assistant(REPLY)], [assistant(REPLY), user("?")]):
        try:
            _, reply, after = template.after_question(*turns, prompts=False).rpartition(REPLY)
        except TemplateRefuses:
            return None
        after = after.removeprefix(marks.closer)  # It may close any message within a turn.
        if reply and after.strip():
            closing: list[int] = []
            for token in tokenizer(after, add_special_tokens=False)["input_ids"]:
                if tokenizer.decode([token]).strip():
                    if token not in added or added[token].content in (marks.opener, marks.closer):
                        break
                    closing.append(token)
            return min(closing, key=lambda token: not added[token].special, default=None)
    return None


def _candidates(template: ChatTemplate) -> Iterator[Thinking]:
    """The surest first."""
    if template.source:
        for options in ({}, _SWITCHED_ON):
            yield from _as_rendered(replace(template, options=options))
    yield from _as_parsed(template)
    added = template.tokenizer.get_added_vocab()
    if THINK.closer in template.source or THINK.closer in added:
        return
    yield from _as_dropped(template)
    for tag in sorted(added):  # Such as `[THINK]`, which only a system prompt asks for.
        for closer in (f"{tag[0]}/{tag[1:]}", tag.replace("START", "END")):
            if "think" in tag.lower() and closer != tag and closer in added:
                yield Thinking(tag, closer)


def _as_rendered(template: ChatTemplate) -> Iterator[Thinking]:
    """Some templates show thinking only as a part of the content, or only before a tool call."""
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": REPLY}]
    conversations = (
        [assistant(REPLY, THOUGHT)],
        [{"role": "assistant", "content": parts}],
        [assistant("", THOUGHT, [("tool", {})]), *results(("tool", "?"))],
    )
    for messages in conversations:
        with suppress(TemplateRefuses):
            turn = template.after_question(*messages, prompts=False).removeprefix(template.header)
            opener, shown, rest = turn.partition(THOUGHT)
            middle, has_reply, _ = rest.partition(REPLY)
            # The header has the opener if the template writes it in every turn.
            opener = opener.strip() or "".join(TAG.findall(template.header)[-1:])
            closer = next(iter(TAG.findall(middle)), middle.strip())
            # A template that takes no parts may print their list.
            if shown and opener and closer and "type" not in opener:
                headers = _headers(template, closer, middle) if has_reply else ()
                yield Thinking(opener, closer, headers)


def _headers(template: ChatTemplate, closer: str, middle: str) -> tuple[str, ...]:
    """What begins a new message after the thinking, and what names the answer's channel."""
    alone = template.after_question(assistant(REPLY), prompts=False).removeprefix(template.header)
    channel = alone.partition(REPLY)[0].strip()
    resumed = middle.partition(closer)[2].strip()
    if not (channel and resumed.endswith(channel)):
        return tuple(filter(None, [resumed]))
    return tuple(filter(None, (resumed.removesuffix(channel).strip(), channel)))


def _as_parsed(template: ChatTemplate) -> Iterator[Thinking]:
    """By transformers' parser, if the model's makers have given it a `response_template`."""
    tokenizer = template.tokenizer
    if not getattr(tokenizer, "response_template", None):
        return
    for opener, closer in _pairs_of_tags(str(tokenizer.response_template).replace("\\", "")):
        for label in ("", "thought\n", "analysis\n"):
            with suppress(ValueError):
                reply = f"{opener}{label}{THOUGHT}{closer}{REPLY}"
                parsed = tokenizer.parse_response(reply, prefix="")
                if parsed.pop("content", "").strip() == REPLY and THOUGHT in parsed.values():
                    yield Thinking(f"{opener}{label}".strip(), closer)


def _as_dropped(template: ChatTemplate) -> Iterator[Thinking]:
    """By what the template cuts out of an earlier reply."""

    def is_cut(content: str) -> bool:
        with suppress(TemplateRefuses):
            text = template.after_question(assistant(content), user("?"))
            return REPLY in text and THOUGHT not in text
        return False

    for opener, closer in _pairs_of_tags(template.source):
        if is_cut(f"{opener}{THOUGHT}{closer}{REPLY}"):
            needs_opener = not is_cut(f"{THOUGHT}{closer}{REPLY}")
            yield Thinking(opener if needs_opener else closer.replace("/", "", 1), closer)


def _pairs_of_tags(source: str) -> Iterator[tuple[str, str]]:
    return permutations([*dict.fromkeys(TAG.findall(source))][:_MAX_TAGS], 2)
