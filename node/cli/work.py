"""`intellect-node start` and `fetch`. The network's libraries are imported late."""

import enum
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, cast

import typer

from node.cli.command import (
    JsonOption,
    fail,
    make_folder,
    require_compute,
    run_until_stopped,
    takes,
)
from node.cli.known import whole_owner, whole_run_id
from node.cli.options import (
    AllowCodeOption,
    EngineOptions,
    JoinOptions,
    PluginOption,
    TicketOption,
    check_ticket,
    joins,
)
from node.cli.volunteer import Preferences, VolunteerOptions
from node.engines.choice import EngineChoice
from node.errors import DiskFull, UserError
from node.protocol.fields import short
from node.protocol.peer import Role
from node.rewards.capabilities import capabilities_from
from node.runtime.disk import has_heard_a_stop
from node.runtime.hardware import detect_hardware
from node.runtime.limits import Hours, confine
from node.runtime.model_files import weight_files
from node.runtime.output import emit
from node.runtime.progress import new_report
from node.runtime.status import Status
from node.transfer.local_model import BaseModelOptions


class RoleChoice(enum.StrEnum):
    auto = "auto"
    inference = "inference"
    validator = "validator"
    relay = "relay"


@dataclass(frozen=True)
class BaseOptions:
    """The options that say where a run's base model may be had, other than from peers."""

    base_model: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Your copy of the run's base model, to save a download."),
    ] = None
    download_base: Annotated[
        bool, typer.Option("--download-base", help="Get the base model from Hugging Face.")
    ] = False

    def check(self) -> BaseModelOptions:
        folder = self.base_model and self.base_model.expanduser().absolute()
        if folder and not (folder.is_dir() and weight_files(folder)):
            raise UserError(f"--base-model takes a folder with .safetensors files, not {folder}")
        return BaseModelOptions(folder, self.download_base)


@joins
@takes("base", BaseOptions)
@takes("computing", EngineOptions)
@takes("own", VolunteerOptions)
def start(
    options: JoinOptions,
    own: VolunteerOptions,
    computing: EngineOptions,
    base: BaseOptions,
    context: typer.Context,
    role: Annotated[
        RoleChoice, typer.Option(help="auto goes by the machine and the run.")
    ] = RoleChoice.auto,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Needed if several runs are on offer.")
    ] = None,
    ticket_text: TicketOption = None,
    allow_code: AllowCodeOption = False,
    plugin: PluginOption = None,
    share_log: Annotated[
        bool, typer.Option("--share-log", help="Let the run's owner read this node's recent log.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Join a run and work for it until it ends. The home remembers the name and the limits."""
    home = options.home_of("node").expanduser()
    preferences = Preferences.of(own, options, computing)
    run_id = whole_run_id(run, home) if run is not None else None
    preferences.follow = preferences.follow and whole_owner(preferences.follow, home)
    if ticket := check_ticket(ticket_text):
        if own.follow and preferences.follow != ticket.owner:
            raise UserError("the ticket is from another owner than --follow names; leave that out")
        preferences.follow = ticket.owner
    hours = Hours() if preferences.hours is None else Hours.parse(preferences.hours)
    keep = make_folder(Path(preferences.keep)) if preferences.keep else None
    if role in (RoleChoice.inference, RoleChoice.validator):
        require_compute(f"the {role} role")
    max_ram = int(preferences.max_ram * 1e9) if preferences.max_ram else None
    choice = _engine_for(role, preferences.computing(computing), max_ram)
    capabilities = capabilities_from(allow_code, plugin)
    base_model = base.check()
    with preferences.joining(options).by(ticket).open("node") as settings:
        settings.require_bootstrap()
        preferences.store_in(settings.home.path)
        from node.daemon import NodeOptions, run_daemon
        from node.roles.supervisor import WorkSettings

        confine(preferences.threads, preferences.priority != "normal")
        key = settings.home.key.public
        status = Status(key, preferences.name or short(key), run=run_id)
        chosen = None if role == RoleChoice.auto else cast(Role, role.value)
        # A run that is named by itself comes before an owner that is only remembered.
        follow = None if run_id and not (own.follow or ticket) else preferences.follow

        def ready() -> None:
            fields = {"address": status.address, "key": key, "monitor": status.monitor}
            if run_id:
                fields["run"] = run_id
            emit(as_json, f"Ready at {status.address} with the key {key}", **fields)

        work = WorkSettings(chosen, run_id, choice, capabilities, share_log, context.obj)
        node_options = NodeOptions(follow, keep, hours, max_ram, base_model, ticket)
        try:
            run_until_stopped(run_daemon(settings, work, node_options, status, ready))
        except DiskFull:
            if not has_heard_a_stop():  # A node that is stopped has nothing to save.
                raise
        if status.slashed:
            fail(f"the run's owner slashed this node: {status.slashed}", 1)


def _engine_for(role: RoleChoice, computing: EngineOptions, max_ram: int | None) -> EngineChoice:
    if role in (RoleChoice.auto, RoleChoice.inference):
        choice = computing.choose_engine()
    elif role == RoleChoice.validator:
        choice = replace(computing, engine="torch", tensor_parallel=1).choose_engine()
    else:
        choice = computing.choose()
    if max_ram and choice.device in ("auto", "cpu", "mps") and not detect_hardware().gpu:
        return replace(choice, max_memory=min(max_ram, choice.max_memory or max_ram))
    return choice


@joins
@takes("base", BaseOptions)
def fetch(
    options: JoinOptions,
    base: BaseOptions,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model folder to make.")],
    step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Waited for. Default: the newest.")
    ] = None,
    patience: Annotated[
        int,
        typer.Option(min=1, metavar="SECONDS", help="Give up after this long with no progress."),
    ] = 300,
    ticket_text: TicketOption = None,
    as_json: JsonOption = False,
) -> None:
    """Bring a checkpoint from peers as a Hugging Face folder. The next one costs only a delta."""
    home = options.home_of("fetch")
    out = out.expanduser().resolve()
    run_id = whole_run_id(run, home)
    base_model = base.check()
    ticket = check_ticket(ticket_text)
    if out.exists() and not out.is_dir():
        raise UserError(f"--out takes a folder, and {out} is a file")
    if home.expanduser().resolve().is_relative_to(out) or out == Path.cwd():
        raise UserError(f"--out is replaced whole, so it cannot be {out}; name a folder of its own")
    make_folder(out.parent)
    with options.by(ticket).open("fetch") as settings:
        settings.require_bootstrap()
        from node.roles.fetch import Fetch

        work = Fetch(run_id, step, out, patience, new_report(), base_model, ticket)
        finished = run_until_stopped(work.run(settings), is_daemon=False)
    if not finished:
        fail("interrupted; the same command resumes", 130)
    emit(as_json, f"Step {work.result['step']} is in {out}", **work.result)
