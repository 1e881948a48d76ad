"""Finds a template's marks in what a model wrote, which may have other blanks between them."""

import re

from node.protocol.chat import TOOL_NAME

#: The name of a tool or of a parameter.
NAME = r"[\w.-]{1,128}"
#: Such as `<tool_call>` and `[TOOL_CALLS]`.
TAG = re.compile(r"<[^<>\n]{1,48}>|\[/?[A-Z_]{2,32}\]")
# A mark may end within a tag, as `<function=` does.
_PIECE = re.compile(rf"{TAG.pattern}|<[^<>\n]*\Z|\w+|.", re.DOTALL)


def pieces_of(text: str) -> list[str]:
    """Its tags, its words and its other characters."""
    return _PIECE.findall(text)


def pattern_of(mark: str) -> str:
    """It allows any blanks between the mark's pieces, and none around it."""
    pieces = (re.escape(each) for each in pieces_of(mark) if each.strip())
    return r"\s*".join(pieces).replace(TOOL_NAME, rf"(?<![\w.-]){NAME}")
