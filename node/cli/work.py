"""`intellect-node start`, `status` and `fetch`. The network's libraries are imported late."""

import enum
import time
from pathlib import Path
from typing import Annotated, cast

import msgspec
import typer

from node.cli.command import (
    HomeOption,
    JsonOption,
    check_hex,
    fail,
    make_folder,
    require_compute,
    run_until_stopped,
    takes,
)
from node.cli.options import AllowCodeOption, EngineOptions, JoinOptions, PluginOption, joins
from node.errors import UserError
from node.protocol.fields import short
from node.protocol.peer import Role
from node.rewards.abilities import abilities_from
from node.runtime.home import default_home, is_in_use
from node.runtime.status import Status, read_status
from node.runtime.terminal.output import emit, printable


class RoleChoice(enum.StrEnum):
    auto = "auto"
    inference = "inference"
    validator = "validator"
    relay = "relay"


@joins
@takes("computing", EngineOptions)
def start(
    options: JoinOptions,
    computing: EngineOptions,
    context: typer.Context,
    role: Annotated[
        RoleChoice, typer.Option(help="auto goes by the machine and the run.")
    ] = RoleChoice.auto,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Needed if several runs are on offer.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What the run's owner calls this node.")] = None,
    allow_code: AllowCodeOption = False,
    plugin: PluginOption = None,
    share_log: Annotated[
        bool, typer.Option("--share-log", help="Let the run's owner read this node's recent log.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Join a run and work for it until it ends."""
    run_id = check_hex(run, "run id") if run is not None else None
    if name is not None and not (0 < len(name) <= 64 and name.isprintable()):
        raise UserError("--name takes 1 to 64 printable characters")
    if role in (RoleChoice.inference, RoleChoice.validator):
        require_compute(f"the {role} role")
    generates = role in (RoleChoice.auto, RoleChoice.inference)
    choice = computing.choose_engine() if generates else computing.choose()
    abilities = abilities_from(allow_code, plugin)
    with options.open("node") as settings:
        settings.require_bootstrap()
        from node.daemon import run_daemon
        from node.roles.supervisor import WorkSettings

        key = settings.home.key.public
        status = Status(key, name or short(key), run=run_id)
        chosen = None if role == RoleChoice.auto else cast(Role, role.value)

        def ready() -> None:
            fields = {"address": status.address, "key": key, "monitor": status.monitor}
            if run_id:
                fields["run"] = run_id
            emit(as_json, f"Ready at {status.address} with the key {key}", **fields)

        work = WorkSettings(chosen, run_id, choice, abilities, share_log, context.obj)
        run_until_stopped(run_daemon(settings, work, status, ready))
        if status.slashed:
            fail(f"the run's owner slashed this node: {status.slashed}", 1)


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
        ("doing", f"{found.activity} ({age:.0f} s)" if running else f"stopped; {found.activity}"),
        ("address", "none: outbound only" if found.reachable is False else found.address),
        ("run", f"{found.run_name} {found.run}".strip() if found.run else "none yet"),
        ("role", f"{', '.join(found.roles)} ({found.why})" if found.roles else "not chosen yet"),
        ("policy", "unknown" if found.step is None else str(found.step)),
        ("peers", str(found.peers)),
        ("groups", f"{totals.accepted} accepted, {totals.rejected} rejected"),
        ("credit", f"{totals.credit} tokens"),
        *((f"step {each.step}", f"{each.outcome} {each.reason}") for each in found.receipts),
    ]
    for label, text in rows:
        print(f"{label:<10}{printable(text)}".rstrip())


@joins
def fetch(
    options: JoinOptions,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model folder to make.")],
    step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Waited for. Default: the newest.")
    ] = None,
    patience: Annotated[
        int,
        typer.Option(min=1, metavar="SECONDS", help="Give up after this long with no progress."),
    ] = 300,
    as_json: JsonOption = False,
) -> None:
    """Bring a checkpoint from peers as a Hugging Face folder. The next one costs only a delta."""
    run_id, out = check_hex(run, "run id"), out.expanduser().resolve()
    home = options.home_of("fetch")
    if out.exists() and not out.is_dir():
        raise UserError(f"--out takes a folder, and {out} is a file")
    if home.expanduser().resolve().is_relative_to(out) or out == Path.cwd():
        raise UserError(f"--out is replaced whole, so it cannot be {out}; name a folder of its own")
    make_folder(out.parent)
    with options.open("fetch") as settings:
        settings.require_bootstrap()
        from node.roles.fetch import Fetch
        from node.runtime.terminal.progress import progress_bar

        with progress_bar() as report:
            work = Fetch(run_id, step, out, patience, report)
            finished = run_until_stopped(work.run(settings))
    if not finished:
        fail("interrupted; the same command resumes", 130)
    emit(as_json, f"Step {work.result['step']} is in {out}", **work.result)
