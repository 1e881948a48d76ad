"""The runs and owners that a home knows, for which the start of an id is enough.

A new one needs the whole: a stranger can search for a key, or a run, with the same start.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from node.cli.command import check_hex
from node.cli.volunteer import Preferences
from node.errors import UserError
from node.roles.ledger_copy import read_copy


def whole_run_id(text: str, home: Path) -> str:
    paths = (*home.expanduser().glob("ledgers/*.ledger"), *home.expanduser().glob("runs/*"))
    return _whole(text, {path.stem for path in paths if len(path.stem) == 64}, "run id")


def whole_owner(text: str, home: Path) -> str:
    if len(text.strip()) == 64:
        return check_hex(text, "owner's key")
    followed = Preferences.stored_in(home).follow
    owners = {followed} if followed else set()
    for path in home.glob("ledgers/*.ledger"):
        with suppress(UserError), read_copy(path) as (run, _):
            owners.add(run.signer)
    return _whole(text, owners, "owner's key")


def _whole(text: str, known: Collection[str], what: str) -> str:
    start = text.strip().lower()
    if not re.fullmatch("[0-9a-f]{1,63}", start):
        return check_hex(text, what)
    found = sorted(each for each in known if each.startswith(start))
    if len(found) > 1:
        raise UserError(f"the {what} {start} is the start of both {found[0]} and {found[1]}")
    if not found:
        raise UserError(
            f"bad {what} {text!r}; one that is new to this home needs all 64 hex digits"
        )
    return found[0]
