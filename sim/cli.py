"""`intellect-sim`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from node.command import (
    JsonOption,
    fail,
    make_folder,
    new_app,
    require_compute,
    run_app,
    run_until_stopped,
)
from node.errors import UserError
from node.files import write_atomically
from node.home import is_in_use
from sim.scenario import load_scenario

app = new_app("Run a whole swarm on this machine, with the production code.")


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(help="A built-in name, or a TOML file.")] = "demo",
    seed: Annotated[int | None, typer.Option(min=0, metavar="N")] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N")] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="For homes, logs and the trained model."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the outcome here, as JSON.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Start a bootstrap, a trainer and nodes as real processes on loopback, and train."""
    from sim.display import Display
    from sim.progress import Progress
    from sim.swarm import simulate

    progress = Progress(load_scenario(scenario, seed=seed, steps=steps))
    require_compute("the simulator")
    folder = make_folder(folder or Path(tempfile.mkdtemp(prefix="intellect-sim-")))
    if is_in_use(folder / "homes" / "trainer"):
        raise UserError(f"{folder} is in use by another simulation; pass another --dir")
    if report:
        make_folder(report.parent)
        if report.is_dir():
            raise UserError(f"--report takes a file, and {report} is a folder")

    with Display(progress, as_json) as display:
        finished = run_until_stopped(simulate(progress, folder, display))
    if not finished:
        fail(f"interrupted; every process is stopped, and the logs are in {folder / 'logs'}", 130)
    outcome = progress.report()
    if report:
        write_atomically(report, json.dumps(outcome, indent=2).encode())
    display.summarise(outcome)


def main() -> None:
    run_app(app)
