"""How a model writes its thinking and its tool calls, and how its template frames other turns.

The owner learns all of this from the chat template. It is only literal text, so a node runs neither
a template nor a pattern of the owner's.
"""

from typing import Annotated, Literal

from msgspec import Meta

from node.protocol.fields import Fields, MiB

#: Within a mark or a frame, these stand for the name of a tool, and of the tool before it.
TOOL_NAME = "\ue010"
LAST_TOOL_NAME = "\ue011"

_ThinkingMark = Annotated[str, Meta(min_length=1, max_length=48)]
_Mark = Annotated[str, Meta(max_length=256)]
_Text = Annotated[str, Meta(max_length=32 * MiB)]


class Thinking(Fields, frozen=True):
    """The marks around a model's thinking.

    Where thinking and answer are messages on two channels, `headers` are what opens the answer's.
    """

    opener: _ThinkingMark = "<think>"
    closer: _ThinkingMark = "</think>"
    headers: Annotated[tuple[_ThinkingMark, ...], Meta(max_length=2)] = ()


THINK = Thinking()


class Frame(Fields, frozen=True):
    """The text that a chat template puts around messages, up to where the model writes again."""

    before: _Text = ""
    between: _Mark = ""
    after: _Text = ""
    #: Whether each message is escaped as within a JSON string.
    escapes: bool = False
    #: Whether the blanks at the start of a message are dropped, and those at its end.
    trims: tuple[bool, bool] = (False, False)


class CallFormat(Fields, frozen=True):
    """How a model writes a tool call: between `opener` and `closer`, in one of these syntaxes.

    - `object`: `{"name": "add", "arguments": {"a": 1}}`
    - `json`: the name, and then `{"a": 1}`. With a `quote`, keys are bare and strings are in that.
    - `python`: `add(a=1)`
    - `pairs`: the name, `first_key`, a key, one of `value_openers` and the value's text, and then
      `next_key` for each further one. A call with no arguments ends with `bare_closer`.

    With a `separator`, several calls share one opener and closer. `wrappers` are what else the
    model writes around its calls.
    """

    syntax: Literal["object", "json", "python", "pairs"]
    opener: _Mark
    closer: _Mark
    separator: _Mark = ""
    wrappers: Annotated[tuple[_Mark, ...], Meta(max_length=4)] = ()
    quote: _Mark = ""
    first_key: _Mark = ""
    value_openers: Annotated[tuple[_Mark, ...], Meta(max_length=2)] = ()
    next_key: _Mark = ""
    bare_closer: _Mark = ""


class Tool(Fields, frozen=True):
    """A tool, with the JSON types that each of its parameters allows. With none, it allows any."""

    name: str
    parameters: tuple[tuple[str, tuple[str, ...]], ...] = ()
