"""`intellect-trainer invite`, `tickets` and `revoke`. They work whether or not a trainer runs."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from node import commands
from node.cli.command import HomeOption, JsonOption
from node.errors import UserError
from node.protocol.fields import short
from node.protocol.tickets import read_ticket
from node.runtime.home import default_home, is_in_use, key_of
from node.runtime.output import emit, print_table
from trainer.cli.control import ask_trainer
from trainer.pool.membership.admission_limits import MAX_MEMBERS
from trainer.state.tickets import TICKETS_FILE, Holder, Issued, Tickets

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_SHOWN_NODES = 8


def invite(
    certify: Annotated[
        bool,
        typer.Option("--certify", help="For one node that you trust as your own. It trains too."),
    ] = False,
    uses: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_MEMBERS, metavar="N", help="Nodes that may join with it."),
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="7d", help="For how long. The units are s, m, h, d and w.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a ticket to this home's runs, and print the line for a friend."""
    if certify and uses not in (None, 1):
        raise UserError("a certifying ticket is good for one node; make one for each")
    seconds = None if expires is None else _seconds_in(expires)
    with _open(home) as (_, store):
        assert store.directions
        issued = store.issue(certify, uses, seconds)
        ticket = store.ticket(issued)
        join = store.directions.line_with(ticket)
    text = f"Ticket {issued.id}. Send this line to a friend:"
    emit(as_json, text, **_describe(issued), ticket=ticket.text(), join=join)
    if not as_json:
        emit(False, f"  {join}")


def tickets(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List this home's tickets, and the nodes that have joined with each. No secret is shown."""
    with _open(home) as (_, store):
        issued = store.issued()
        holders = store.holders()
    rows = [["id", "kind", "state", "uses", "expires", "nodes"]]
    for each in issued:
        fields = _describe(each)
        own = [one for one in holders if one.ticket == each.id]
        if as_json:
            emit(True, "", **fields, nodes=[{"key": one.key, "name": one.name} for one in own])
        uses = f"{each.uses} of {each.most_uses}" if each.most_uses else str(each.uses)
        cells = (each.id, fields["kind"], fields["state"], uses, fields["expires"] or "never")
        rows.append([*map(str, cells), _names(own)])
    if not as_json:
        print_table(rows)


def revoke(
    which: Annotated[
        str, typer.Argument(metavar="TICKET", help="Its id in 'tickets', or the ticket itself.")
    ],
    nodes: Annotated[
        bool, typer.Option("--nodes", help="Also put out the nodes that have joined with it.")
    ] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let no more nodes join with a ticket."""
    with _open(home) as (folder, store):
        issued = _find(store, which, str(folder.absolute()) if home else "")
        own = [each for each in store.holders() if each.ticket == issued.id]
        if nodes and own and not is_in_use(folder):
            raise UserError("--nodes needs a running trainer, which signs their bans; start it")
        store.revoke(issued.id)
        if nodes:
            for holder in own:
                ask_trainer(folder, "ban", holder.key)
    text = f"Ticket {issued.id} is revoked."
    if own:
        fate = "Put out" if nodes else "Still members, unless you add --nodes"
        text += f" {fate}: {_names(own)}."
    emit(as_json, text, revoked=issued.id, nodes=[each.key for each in own], put_out=nodes)


@contextmanager
def _open(home: Path | None) -> Iterator[tuple[Path, Tickets]]:
    folder = (home or default_home("trainer")).expanduser()
    advice = f"no trainer has been ready in {folder} yet; start it first, or pass its --home"
    if not (folder / TICKETS_FILE).exists():
        raise UserError(advice)
    with closing(Tickets(folder, key_of(folder).public)) as store:
        if store.directions is None:
            raise UserError(advice)
        yield folder, store


def _find(store: Tickets, which: str, home: str) -> Issued:
    if re.fullmatch("[0-9]{1,18}", which.strip()):
        found = [each for each in store.issued() if each.id == int(which)]
    else:
        secret = read_ticket(which).secret
        found = [each for each in store.issued() if each.secret == secret]
    if not found:
        raise UserError(f"this home has no such ticket; `{commands.list_tickets(home)}` lists them")
    return found[0]


def _seconds_in(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([smhdw])", text.strip().lower())
    if not match or not float(match[1]):
        raise UserError(f"--expires takes a time such as 90m, 12h or 7d, not {text!r}")
    return float(match[1]) * _UNITS[match[2]]


def _describe(issued: Issued) -> dict[str, object]:
    if issued.is_standing:
        kind = "standing"
    elif issued.certifies:
        kind = "certifying"
    else:
        kind = "plain"
    expires = datetime.fromtimestamp(issued.expires).astimezone() if issued.expires else None
    return {
        "id": issued.id,
        "kind": kind,
        "state": issued.state(time.time()),
        "uses": issued.uses,
        "most_uses": issued.most_uses,
        "expires": expires and expires.isoformat(timespec="seconds"),
    }


def _names(holders: list[Holder]) -> str:
    names = [f"{each.name} ({short(each.key)})" for each in holders[:_SHOWN_NODES]]
    if len(holders) > _SHOWN_NODES:
        names.append(f"{len(holders) - _SHOWN_NODES} more")
    return ", ".join(names)
