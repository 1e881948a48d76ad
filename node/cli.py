"""`intellect-node`. The network's libraries are imported late, so that `--help` is quick."""

import enum
import re
import time
from typing import Annotated, cast

import msgspec
import typer

from node.command import (
    BootstrapOption,
    HomeOption,
    HttpsPortOption,
    JsonOption,
    ListenOption,
    emit,
    fail,
    new_app,
    printable,
    require_compute,
    run_app,
    run_until_stopped,
)
from node.dht.addresses import check_bootstraps, choose_endpoint
from node.errors import UserError
from node.home import Home, default_home, is_in_use
from node.protocol.fields import short
from node.protocol.peer import Role
from node.status import Status, read_status

app = new_app("Lend this machine to a reinforcement-learning run.")


class RoleChoice(enum.StrEnum):
    auto = "auto"
    inference = "inference"
    validator = "validator"
    relay = "relay"


@app.command()
def start(
    context: typer.Context,
    role: Annotated[RoleChoice, typer.Option(help="auto chooses by hardware.")] = RoleChoice.auto,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Needed if several runs are on offer.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What the run's owner calls this node.")] = None,
    home: HomeOption = None,
    bootstrap: BootstrapOption = None,
    listen: ListenOption = None,
    https_port: HttpsPortOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Join a run and work for it until it ends."""
    given = check_bootstraps(bootstrap or [])
    run_id = _check_run_id(run) if run is not None else None
    if name is not None and not (0 < len(name) <= 64 and name.isprintable()):
        raise UserError("--name takes 1 to 64 printable characters")
    if role in (RoleChoice.inference, RoleChoice.validator):
        require_compute(f"the {role} role")
    with Home(home or default_home("node")) as opened:
        bootstraps = opened.bootstraps(given)
        endpoint = choose_endpoint(listen, bootstraps)
        if not bootstraps:
            raise UserError(
                "no bootstrap is known; pass --bootstrap with the address from the run's owner, "
                "or from your own 'intellect-bootstrap start'"
            )
        from node.daemon import Settings, run_daemon

        status = Status(opened.key.public, name or short(opened.key.public), run=run_id)
        chosen = None if role == RoleChoice.auto else cast(Role, role.value)
        settings = Settings(chosen, run_id, endpoint, https_port, bootstraps, context.obj)

        def ready() -> None:
            fields = {"address": status.address, "key": status.key}
            text = f"Ready at {status.address} with the key {status.key}"
            emit(as_json, text, **fields, **({"run": run_id} if run_id else {}))

        run_until_stopped(run_daemon(opened, settings, status, ready))
        if status.slashed:
            fail(f"the run's owner slashed this node: {status.slashed}", 1)


@app.command()
def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show what the daemon of this home is doing, and what it has earned."""
    path = (home or default_home("node")).expanduser()
    found = read_status(path)
    if found is None:
        raise UserError(f"no node has run in {path}; pass its --home, or 'intellect-node start'")
    running = is_in_use(path)
    if as_json:
        emit(True, "", running=running, **msgspec.to_builtins(found))
        return
    totals, age = found.totals, max(0, time.time() - found.since)
    rows = [
        ("node", f"{found.name}, key {found.key}"),
        ("state", f"{found.activity} ({age:.0f} s)" if running else f"stopped; {found.activity}"),
        ("address", found.address),
        ("run", f"{found.run_name} {found.run}".strip() if found.run else "none yet"),
        ("role", ", ".join(found.roles) or "not chosen yet"),
        ("policy", "unknown" if found.step is None else str(found.step)),
        ("peers", str(found.peers)),
        ("groups", f"{totals.accepted} accepted, {totals.rejected} rejected"),
        ("credit", f"{totals.credit} tokens"),
        *((f"step {each.step}", f"{each.outcome} {each.reason}") for each in found.receipts[-5:]),
    ]
    for label, text in rows:
        print(f"{label:<10}{printable(text)}".rstrip())


def _check_run_id(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise UserError(f"bad run id {text!r}; expected the 64 hex digits that the trainer prints")
    return text.strip().lower()


def main(compute: str = "node.compute:Compute") -> None:
    run_app(app, obj=compute)
