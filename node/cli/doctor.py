"""`intellect-node runs` and `doctor`, which inspect the network and this machine, and join none."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from node.cli.command import JsonOption, fail
from node.cli.known import whole_run_id
from node.cli.options import (
    AllowCodeOption,
    DeviceOption,
    JoinOptions,
    PluginOption,
    TicketOption,
    check_ticket,
    joins,
)
from node.cli.volunteer import Preferences
from node.compute.launch import start_adviser, start_trial
from node.engines.choice import EngineChoice, choose_engine, installed_vllm
from node.errors import UserError
from node.model.memory.setup import Setup
from node.protocol.fields import GiB
from node.rewards.capabilities import capabilities_from
from node.rewards.sandbox import sandbox_problem
from node.runtime.child import Child, ChildFailed
from node.runtime.hardware import (
    computes_on_gpu,
    detect_hardware,
    has_apple_gpu,
    has_compute,
    use_device,
    used_device,
)
from node.runtime.home import key_of, remembered_bootstraps, remembered_run
from node.runtime.output import emit, print_table
from node.runtime.scratch import ScratchFolder
from node.runtime.unusable_cards import why_card_is_unusable
from node.settings import Settings

#: Prints a check by its name, whether it has passed, and what was found.
ReportCheck = Callable[[str, bool, str], None]


@joins
def runs(options: JoinOptions, as_json: JsonOption = False) -> None:
    """List the runs that are announced, and that some peer answers for."""
    from node.roles.diagnostics import list_runs

    with _throwaway_settings(options) as settings:
        found = asyncio.run(list_runs(settings))
    if as_json:
        for each in found:
            emit(True, "", **each)
    elif found:
        rows = [[str(value) for value in each.values()] for each in found]
        print_table([list(found[0]), *rows])
    else:
        print("No run is on offer.")


@joins
def doctor(
    options: JoinOptions,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Default: the one on offer.")
    ] = None,
    ticket_text: TicketOption = None,
    device: DeviceOption = "auto",
    allow_code: AllowCodeOption = False,
    plugin: PluginOption = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Run the engine for a few seconds, and check it.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Say how this machine could train it alone.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if a check fails.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check this machine, and if a bootstrap is known, its link and its fit to a run."""
    failed: list[str] = []
    home = options.home_of("node").expanduser()

    def report(name: str, ok: bool, detail: str) -> None:
        if not ok:
            failed.append(name)
        text = f"{name:<10}{'ok' if ok else 'no':<4}{detail}"
        emit(as_json, text, check=name, ok=ok, detail=detail)

    run_id = whole_run_id(run, home) if run else None
    ticket = check_ticket(ticket_text)
    options = options.by(ticket)
    use_device(device)
    problem = sandbox_problem()
    capabilities = capabilities_from(allow_code and not problem, plugin)
    report("hardware", True, _hardware())
    if unusable := why_card_is_unusable():
        report("gpu", False, unusable)
        use_device("cpu")
    choice = _check_engine(report)
    if measure and choice:
        _measure(choice, home, report)
    if choice and (model or computes_on_gpu()):
        _check_training(model, report)
    report("sandbox", not problem, problem or "works; pass --allow-code to take code tasks")
    report("rewards", True, ", ".join(capabilities.graders))
    if options.bootstrap or remembered_bootstraps(home):
        from node.roles.diagnostics import check_against_run
        from node.roles.discovery import Wanted
        from node.roles.joining import JoinCredentials

        preferences = Preferences.stored_in(home)
        owner = None
        if ticket:
            owner = ticket.owner
        elif not run_id:
            owner = preferences.follow
        last = remembered_run(home)
        wanted = Wanted(run_id, owner, last)
        credentials = JoinCredentials(preferences.name or "doctor", ticket)
        # A private run knows the home's key, and a ticket may be good for only one.
        key = key_of(home) if ticket or owner or last else None
        with _throwaway_settings(options) as settings:
            settings = replace(settings, member_key=key)
            asyncio.run(check_against_run(settings, wanted, credentials, capabilities, report))
    else:
        report(
            "network",
            False,
            "no bootstrap is known; pass --ticket or --bootstrap to check against a run",
        )
    if strict and failed:
        fail(f"these checks failed: {', '.join(dict.fromkeys(failed))}", 1)


def _hardware() -> str:
    hardware = detect_hardware()
    gpu = "an Apple GPU, which shares that memory" if has_apple_gpu() else "no GPU"
    if hardware.gpu:
        gpu = f"{hardware.gpu} with {hardware.gpu_memory / GiB:.0f} GiB"
    return f"{hardware.cores} cores, {hardware.memory / GiB:.0f} GiB, {gpu}"


def _check_engine(report: ReportCheck) -> EngineChoice | None:
    if not has_compute():
        report("engine", False, "it can only relay; to generate, install intellect-node[compute]")
        return None
    choice = choose_engine("auto", 1, detect_hardware(), installed_vllm())
    report("engine", True, choice.name)
    return replace(choice, device=used_device())


def _check_training(model: str | None, report: ReportCheck) -> None:
    try:
        with Child(start_adviser) as child:
            advice = child.remote.advise(model, Setup())
    except (ChildFailed, UserError) as failure:
        return report("training", False, str(failure))
    if advice.setup:
        return report("training", True, f"{model} fits alone: {advice.setup}")
    lack = f"{model} does not fit {advice.device}; " if model else ""
    return report("training", bool(advice.largest and not model), lack + advice.instead())


def _measure(choice: EngineChoice, home: Path, report: ReportCheck) -> None:
    try:
        with (
            ScratchFolder(home if home.is_dir() else None) as folder,
            Child(start_trial, folder, choice, spins=True) as child,
        ):
            speed, assigned = child.remote.generate()
            report("speed", True, speed)
            if choice.name == "vllm":
                child.restart()
            finding = child.remote.check(assigned)
    except (ChildFailed, UserError) as failure:
        report("output", False, f"the engine has failed: {failure}")
        return
    if finding.judgement == "accepted":
        report("output", True, "it passes a validator's checks")
    else:
        report("output", False, f"it fails a validator's checks ({finding.detail})")


@contextmanager
def _throwaway_settings(options: JoinOptions) -> Iterator[Settings]:
    """Settings with a throwaway key, on the home's disk, so that a daemon may hold the home."""
    home = options.home_of("node").expanduser()
    bootstraps = options.bootstrap or remembered_bootstraps(home)
    with (
        ScratchFolder(home if home.is_dir() else None) as folder,
        replace(options, home=folder, bootstrap=bootstraps).open("node") as settings,
    ):
        settings.require_bootstrap()
        yield settings
