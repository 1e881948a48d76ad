"""`intellect-sim`."""

import json
import math
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from node.cli.command import (
    JsonOption,
    fail,
    make_folder,
    new_app,
    require_compute,
    run_app,
    run_until_stopped,
)
from node.errors import UserError
from node.protocol.run import Precision
from node.runtime.files import write_atomically
from node.runtime.home import is_in_use
from node.runtime.output import emit, print_table
from sim.scenarios.loading import load_scenario

app = new_app("Run a whole swarm on this machine, with the production code.")

_REPORT_START = b'{\n  "version": 1,\n'

ReportOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the outcome here, as JSON.")
]
ShareOption = Annotated[float, typer.Option(min=0, max=1, metavar="SHARE", help="Of the nodes.")]


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(help="A built-in name, or a TOML file.")] = "demo",
    seed: Annotated[int | None, typer.Option(min=0, metavar="N")] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N")] = None,
    precision: Annotated[Precision | None, typer.Option(help="In place of the scenario's.")] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="For homes, logs and the trained model."),
    ] = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a bootstrap, a trainer and nodes as real processes on loopback, and train."""
    require_compute("the simulator")
    from sim.swarm.display import Display
    from sim.swarm.progress import RunProgress
    from sim.swarm.run import simulate

    progress = RunProgress(load_scenario(scenario, seed=seed, steps=steps, precision=precision))
    folder = make_folder(folder or Path(tempfile.mkdtemp(prefix="intellect-sim-")))
    if is_in_use(folder / "homes" / "trainer"):
        raise UserError(f"{folder} is in use by another simulation; pass another --dir")
    _check_report(report)

    with Display(progress, as_json) as display:
        finished = run_until_stopped(simulate(progress, folder, display))
    if not finished:
        fail(f"interrupted; every process is stopped, and the logs are in {folder / 'logs'}", 130)
    outcome = progress.report()
    if report:
        write_atomically(report, json.dumps(outcome, indent=2).encode())
    display.summarise(outcome)


@app.command()
def scale(
    nodes: Annotated[int, typer.Option(min=1, max=100_000, metavar="N")] = 1000,
    gigabytes: Annotated[
        float, typer.Option(min=0.001, max=1e4, metavar="GB", help="Of the checkpoint.")
    ] = 62,
    delta: Annotated[
        float | None,
        typer.Option(min=1e-6, max=1e4, metavar="GB", help="Send a delta in place of the whole."),
    ] = None,
    step_minutes: Annotated[
        float, typer.Option(min=0.001, metavar="N", help="Of a training step.")
    ] = 22,
    megabits: Annotated[
        float | None,
        typer.Option(min=1, max=1e6, metavar="MBIT", help="Every link. Default: a mix."),
    ] = None,
    round_trip: Annotated[
        float, typer.Option(min=0, max=5000, metavar="MS", help="The mean.")
    ] = 80,
    outbound_only: ShareOption = 0.8,
    punching: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, metavar="SHARE", help="Those serve, and so many of their pairs can meet."
        ),
    ] = None,
    churn: ShareOption = 0.05,
    liars: ShareOption = 0.02,
    shards: Annotated[int, typer.Option(min=1, max=8192, metavar="N")] = 256,
    seed: Annotated[int, typer.Option(min=0, metavar="N")] = 0,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forecast how long an update takes to reach every node, on a virtual clock."""
    from sim.broadcast.forecast import BroadcastPlan, forecast
    from trainer.config import MAX_ASYNC_LEVEL

    shares = (outbound_only, churn, liars)
    optional = (each or 0 for each in (megabits, delta, punching))
    if any(map(math.isnan, (gigabytes, step_minutes, round_trip, *shares, *optional))):
        raise UserError("an option is not a number")
    _check_report(report)
    plan = BroadcastPlan(
        nodes=nodes,
        size=gigabytes * 1e9,
        shards=shards,
        megabits=megabits,
        round_trip=round_trip / 1000,
        seed=seed,
        outbound_only=outbound_only,
        churn=churn,
        liars=liars,
        punching=punching,
        delta=delta * 1e9 if delta else None,
    )
    times = forecast(plan)
    # Generating takes one step, and the update must have arrived before that begins.
    level = 1 + math.ceil(times["seconds"] / 60 / step_minutes)
    outcome = {"version": 1, **asdict(plan), **times, "async_level": level}
    if report:
        write_atomically(report, json.dumps(outcome, indent=2).encode())
    if as_json:
        emit(True, "", **outcome)
        return
    what = f"a delta of {delta:g} GB" if delta else f"{gigabytes:g} GB"
    print(f"Simulated: {what} to {nodes} nodes, until the last has it")
    parts = {"encode_seconds": "  of that, encoding", "rebuild_seconds": "  and rebuilding"}
    labels = {
        "seconds": "this swarm",
        **(parts if delta else {}),
        "floor_seconds": "bandwidth floor",
        "relay_tree_seconds": "relay tree, at best",
        "origin_alone_seconds": "origin alone",
    }
    print_table([[label, _duration(times[name])] for name, label in labels.items()])
    beyond = (
        f"; the trainer allows {MAX_ASYNC_LEVEL}, so it would wait"
        if level > MAX_ASYNC_LEVEL
        else ""
    )
    print(f"With steps of {step_minutes:g} min, that needs async level {level}{beyond}.")


@app.command()
def plan(
    name: Annotated[
        str, typer.Argument(metavar="[PLAN]", help="paper, friends, or a TOML file.")
    ] = "paper",
    seed: Annotated[int, typer.Option(min=0, metavar="N")] = 0,
    faults: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Instead, look for bugs under N schedules of faults."
        ),
    ] = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forecast the time of a step on some machines, what it waits for, and what to add."""
    require_compute("plan")
    from sim.virtual.reports import report_faults, report_pace
    from sim.virtual.spec import load_plan

    loaded = load_plan(name)
    _check_report(report)
    outcome, lines = report_faults(loaded, seed, faults) if faults else report_pace(loaded, seed)
    if report:
        write_atomically(report, json.dumps(outcome, indent=2).encode())
    print(json.dumps(outcome) if as_json else "\n".join(lines))
    if outcome.get("failures"):
        raise typer.Exit(1)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds / 60:,.1f} min"


def _check_report(report: Path | None) -> None:
    if report:
        make_folder(report.parent)
        if report.is_dir():
            raise UserError(f"--report takes a file, and {report} is a folder")
        if report.is_file() and report.stat().st_size and not _is_a_report(report):
            raise UserError(f"{report} exists already, and is no report; name another file")


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_REPORT_START)) == _REPORT_START


def main() -> None:
    run_app(app)
