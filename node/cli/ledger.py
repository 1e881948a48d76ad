"""`ledger`, of `intellect-node` and of `intellect-trainer`."""

import csv
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from node.cli.command import HomeOption, JsonOption
from node.errors import UserError
from node.protocol.envelope import Signed
from node.protocol.fields import short
from node.protocol.ledger import COUNTS, Event, LedgerEntry
from node.roles.ledger_copy import read_copy
from node.runtime.home import default_home
from node.runtime.output import emit, print_table, printable

# Where a formula could begin. A spreadsheet that splits at another separator than the comma pays
# no heed to our quotes, and begins a cell after each. `printable` leaves no tab or line break.
_FORMULA = re.compile(r"""(?:^|(?<=[,;|]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def ledger_command(home_name: str) -> Callable[..., None]:
    def ledger(
        path: Annotated[
            Path | None, typer.Argument(metavar="[FILE]", help="Default: the home's newest copy.")
        ] = None,
        as_csv: Annotated[bool, typer.Option("--csv", help="Print every event as CSV.")] = False,
        home: HomeOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Check a ledger's signatures and chain, and print each node's totals."""
        folder = (home or default_home(home_name)).expanduser()
        copies = sorted(folder.glob("ledgers/*.ledger"), key=lambda each: each.stat().st_mtime)
        if path is None and not copies:
            raise UserError(f"{folder} holds no ledger; name a file, or pass another --home")
        path = path or copies[-1]
        with read_copy(path) as (_, entries):
            count = sum(1 for _ in entries)  # All is checked before anything is printed.
        with read_copy(path) as (run, entries):
            if as_csv:
                _print_events(entries)
                return
            if not as_json:
                print(f"Run {run.digest}: {count} entries, all signed by its owner and in order.")
            _print_totals(entries, as_json)

    return ledger


def _print_events(entries: Iterable[Signed[LedgerEntry]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["entry", "step", *Event.__struct_fields__])
    for entry in entries:
        for event in entry.body.events:
            note = _FORMULA.sub("'", printable(event.note))
            fields = asdict(event) | {"note": note}
            writer.writerow([entry.body.number, entry.body.step, *fields.values()])


def _print_totals(entries: Iterable[Signed[LedgerEntry]], as_json: bool) -> None:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    notes: dict[tuple[str, str], str] = {}
    for entry in entries:
        for event in entry.body.events:
            totals[event.key].update({name: getattr(event, name) for name in COUNTS})
            notes[event.key, event.kind] = event.note
            if event.kind == "returned" and event.pardoned:
                notes.pop((event.key, "slashed"), None)
    rows = [["key", "name", *COUNTS, "slashed"]]
    for key, counts in totals.items():
        name = notes.get((key, "admitted"), "")
        slashed = notes.get((key, "slashed"))
        rows.append([short(key), name, *(str(counts[each]) for each in COUNTS), slashed or ""])
        if as_json:
            emit(True, "", key=key, name=name, **counts, slashed=slashed)
    if not as_json:
        print_table(rows)
