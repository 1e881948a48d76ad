"""What a command prints. A stranger's text stays text."""

import json
import os
import stat
import sys
from typing import TextIO

from node.runtime.disk import block_for_room
from node.runtime.files import write_whole


def printable(text: str) -> str:
    """Text that cannot move the cursor, recolour the terminal or forge a line of the log."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def emit(as_json: bool, text: str, **fields: object) -> None:
    """Print one result, for a program or for a person."""
    line = json.dumps(fields) if as_json else printable(text)
    block_for_room(lambda: print_whole(line, sys.stdout), "the standard output")


def print_whole(line: str, stream: TextIO) -> None:
    """Prints a line. A file on a full disk gets all of it or none."""
    if stream in (sys.__stdout__, sys.__stderr__) and _is_a_file(stream):
        stream.flush()
        write_whole(stream.fileno(), f"{line}\n".encode(stream.encoding, "backslashreplace"))
    else:
        # In one write, for other threads' sake.
        print(f"{line}\n", end="", file=stream, flush=True)


def _is_a_file(stream: TextIO | None) -> bool:
    return stream is not None and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)


def print_table(rows: list[list[str]]) -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def quoted(text: str) -> list[str]:
    """Its lines, set apart from ours."""
    return [f"  | {line}" for line in text.split("\n")]
