"""What a command prints. A stranger's text stays text."""

import json


def printable(text: str) -> str:
    """Text that cannot move the cursor, recolour the terminal or forge a line of the log."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def emit(as_json: bool, text: str, **fields: object) -> None:
    """Print one result, for a program or for a person."""
    print(json.dumps(fields) if as_json else printable(text), flush=True)


def print_table(rows: list[list[str]]) -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def quoted(text: str) -> list[str]:
    """Its lines, set apart from ours."""
    return [f"  | {line}" for line in text.split("\n")]
