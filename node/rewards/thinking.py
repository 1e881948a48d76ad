"""Tells a model's thinking from what it says, by that model's own marks."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from node.protocol.chat import Thinking

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Enough for the longest opener, at a token for each character.
_LAST_TOKENS = 64


class SplitReply(NamedTuple):
    """A reply's thinking, what it says before the last of that, and what it says after."""

    thinking: str
    before: str
    after: str


def split_thinking(reply: str, marks: Thinking, call_opener: str = "(?!)") -> SplitReply:
    """Take a reply apart at its marks. Nothing comes after thinking that never ends.

    `call_opener` is a pattern. From its first match outside of thinking on, marks are only text,
    since they may stand within an argument.
    """
    events = f"(?P<opener>{re.escape(marks.opener)})|(?P<closer>{re.escape(marks.closer)})"
    thoughts: list[str] = []
    said: list[str] = []
    start = 0
    is_thinking = False
    for found in re.finditer(f"{events}|{call_opener}", reply):
        passed = reply[start : found.start()]
        # A prompt may have opened the thinking. But a channel's closer ends other messages too.
        if found["closer"] and (is_thinking or not marks.headers):
            thoughts.append(passed)
            start = found.end()
            is_thinking = False
        elif found["opener"] and not is_thinking:
            said.append(passed)
            start = found.end()
            is_thinking = True
        elif not (is_thinking or found["closer"]):
            break
    if is_thinking:
        thoughts.append(reply[start:])
    return SplitReply("\n".join(thoughts), "".join(said), "" if is_thinking else reply[start:])


def without_headers(text: str, marks: Thinking) -> str:
    """For what a model with channels says outside of its thinking."""
    if marks.headers:
        for mark in (*marks.headers, marks.closer):
            text = text.replace(mark, "")
    return text


def answer_in(reply: str, marks: Thinking) -> str:
    """What follows the thinking."""
    return without_headers(split_thinking(reply, marks).after, marks)


def opened_thinking(tokenizer: "Tokenizer", context: Sequence[int], marks: Thinking) -> str:
    """The opener, if the template has written it for the model at the end of these tokens."""
    tail = tokenizer.decode(list(context[-_LAST_TOKENS:]))
    return marks.opener if tail.rstrip().endswith(marks.opener) else ""
