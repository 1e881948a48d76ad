"""`status`, of `intellect-node` and of `intellect-trainer`."""

import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from node.cli.command import HomeOption, JsonOption
from node.cli.volunteer import Preferences
from node.errors import UserError
from node.protocol.diagnosis import Cause, Diagnosis
from node.protocol.ledger import COUNTS
from node.roles.ledger_copy import read_copy
from node.runtime.home import default_home, is_in_use
from node.runtime.output import emit, printable
from node.runtime.status import Status, read_status
from node.wording import counted

_KILLED = Diagnosis(
    Cause.FAILED,
    "alarm",
    "The trainer ended without a word: it was killed, or its machine went down.",
    remedy="Start it again, and it resumes from the last save.",
)


def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show what the daemon of this home is doing, and what it has contributed."""
    path = (home or default_home("node")).expanduser()
    found = read_status(path)
    if found is None:
        raise UserError(f"no node or trainer has run in {path}; pass its --home")
    running = is_in_use(path)
    if "trainer" in found.roles:
        return _show_trainer(found, running, as_json)
    return _show_node(path, found, running, as_json)


def trainers_status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show why the run is as fast or as stuck as it is, or how it ended, and what would help."""
    status(home or default_home("trainer"), as_json)


def _show_trainer(found: Status, running: bool, as_json: bool) -> None:
    diagnosis = found.diagnosis
    if not running and found.state != "ended":
        diagnosis = _KILLED
    if as_json:
        fields = {name: getattr(found, name) for name in ("run", "run_name", "step", "progress")}
        told = msgspec.to_builtins(diagnosis)
        return emit(True, "", running=running, **fields, dashboard=found.monitor, diagnosis=told)
    return _print_rows(
        [
            ("run", f"{found.run_name} {found.run or ''}".strip()),
            ("doing", found.progress if running else ""),
            *_rows_of(diagnosis),
            ("dashboard", found.monitor if running else ""),
        ]
    )


def _rows_of(diagnosis: Diagnosis | None) -> list[tuple[str, str]]:
    if diagnosis is None:
        return []
    return [
        ("diagnosis", diagnosis.summary),
        *(("", each) for each in diagnosis.details),
        ("remedy", diagnosis.remedy),
        ("", f"`{diagnosis.command}`" if diagnosis.command else ""),
    ]


def _show_node(path: Path, found: Status, running: bool, as_json: bool) -> None:
    ever = _contributed(path, found)
    preferences = Preferences.stored_in(path)
    if as_json:
        fields = msgspec.to_builtins(found)
        emit(True, "", running=running, **fields, contributed=ever, choices=preferences.given())
        return
    totals = found.totals
    age = max(0, time.time() - found.since)
    groups = f"{totals.accepted} accepted, {totals.rejected} rejected"
    accepted = counted(ever["accepted"], "group")
    rows = [
        ("node", f"{found.name}, key {found.key}"),
        ("doing", f"{found.activity} ({age:.0f} s)" if running else f"stopped; {found.activity}"),
        ("progress", found.progress if running else ""),
        ("owner", found.owners_activity if running else ""),
        *_rows_of(found.diagnosis if running else None),
        ("follows", preferences.follow or ""),
        ("limits", preferences.flags()),
        ("address", "" if found.reachable is False else found.address),
        ("line", found.line.line),
        ("reached", found.line.reached),
        ("advice", found.line.advice),
        ("run", f"{found.run_name} {found.run}".strip() if found.run else "none yet"),
        ("role", f"{', '.join(found.roles)} ({found.why})" if found.roles else "not chosen yet"),
        ("policy", "unknown" if found.step is None else str(found.step)),
        (
            "peers",
            f"{found.peers}, which were sent {found.sent_bytes / 1e6:.1f} MB since the start",
        ),
        ("groups", f"{groups}, {totals.trained_on} trained on"),
        ("gradients", f"of {totals.gradient_tokens} tokens" if totals.gradient_tokens else ""),
        ("credit", f"{totals.credit} tokens"),
        ("in all", f"{ever['credit']} tokens in {accepted}, in {counted(ever['runs'], 'run')}"),
        *((f"step {each.step + 1}", f"{each.outcome} {each.reason}") for each in found.receipts),
    ]
    _print_rows(rows)


def _print_rows(rows: list[tuple[str, str]]) -> None:
    for label, text in rows:
        if text:
            print(f"{label:<10}{printable(text)}".rstrip())


def _contributed(home: Path, found: Status) -> dict[str, int]:
    """Its totals over all runs, by the home's ledgers, or by an owner's word if that is newer."""
    by_run: dict[str, Counter[str]] = {}
    for path in home.glob("ledgers/*.ledger"):
        with suppress(UserError), read_copy(path) as (run, entries):  # It may be being written.
            counts = by_run[run.digest] = Counter[str]()
            for entry in entries:
                for event in entry.body.events:
                    if event.key == found.key:
                        counts.update({name: getattr(event, name) for name in COUNTS})
    for told, totals in found.by_run.items():
        newer = Counter({name: getattr(totals, name) for name in COUNTS})
        by_run[told] = by_run.get(told, Counter[str]()) | newer
    total = sum(by_run.values(), Counter[str]())
    runs = sum(1 for counts in by_run.values() if counts.total())
    return {name: total[name] for name in COUNTS} | {"runs": runs}
