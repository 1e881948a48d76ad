"""`intellect-trainer runs` and `export`: what a home's runs have left."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from node.cli.command import HomeOption, JsonOption, make_folder, require_compute
from node.errors import UserError
from node.protocol.fields import short
from node.protocol.run import recipe_of
from node.runtime.folders import copy_files, updating
from node.runtime.home import default_home, is_in_use, remembered_run
from node.runtime.output import emit, print_table
from node.runtime.portable import make_portable
from trainer.learner.launch import export_policy, export_saved_state

if TYPE_CHECKING:
    from trainer.state.results import Results

RunOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Or its start. Default: the last started.")
]


def trainers_home(home: Path | None) -> Path:
    return (home or default_home("trainer")).expanduser()


def runs(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List this home's runs, the newest first, with their results."""
    require_compute("runs")
    from trainer.state.results import stored_results

    path = trainers_home(home)
    running = remembered_run(path) if is_in_use(path) else None
    found = [_summary(each, running) for each in stored_results(path)]
    if as_json:
        for each in found:
            emit(True, "", **each)
    elif found:
        cells = [_cells(each) for each in found]
        print_table([list(cells[0]), *(list(each.values()) for each in cells)])
    else:
        print(f"No run was trained in {path}.")


def _summary(results: "Results", running: str | None) -> dict[str, Any]:
    from trainer.metrics.events import read_events
    from trainer.run.provenance import saved_config
    from trainer.state.kept import best_in

    last: dict[str, dict[str, Any]] = {}
    for event in read_events(results.metrics):
        last[event["event"]] = event
        if event["event"] == "step":
            last.pop("finished", None)
    best = best_in(results.checkpoints)
    run = results.run
    ended = "finished" if "finished" in last else "stopped"
    return {
        "run": run.digest,
        "name": run.body.name,
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(results.started)),
        "model": recipe_of(run).model.name,
        "state": "running" if run.digest == running else ended,
        "step": last.get("step", {}).get("step", 0),
        "steps": saved_config(results).get("steps"),
        "reward": last.get("step", {}).get("reward"),
        "accuracy": last.get("evaluation", {}).get("accuracy"),
        "best_accuracy": best and best.reward,
        "best_step": best and best.step,
        "continues": results.continues or None,
        "folder": str(results.folder.absolute()),
    }


def _cells(found: dict[str, Any]) -> dict[str, str]:
    def number(name: str) -> str:
        return "" if found[name] is None else f"{found[name]:.3f}"

    has_best = found["best_step"] is not None
    return {
        "run": short(found["run"]),
        "name": found["name"],
        "started": found["started"][:16].replace("T", " "),
        "model": found["model"],
        "state": found["state"],
        "step": f"{found['step']}/{found['steps'] or '?'}",
        "reward": number("reward"),
        "held-out": number("accuracy"),
        "best": f"{number('best_accuracy')} at {found['best_step']}" if has_best else "",
        "continues": short(found["continues"] or ""),
    }


def export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model folder to make.")],
    run: RunOption = None,
    best: Annotated[bool, typer.Option("--best", help="The best by held-out reward.")] = False,
    step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Default: the last that was saved.")
    ] = None,
    merged: Annotated[
        bool, typer.Option("--merged", help="Of a LoRA run, the whole model and not the adapter.")
    ] = False,
    in_fp32: Annotated[
        bool, typer.Option("--fp32", help="The last saved step with every bit, and not in bf16.")
    ] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run's weights as a Hugging Face folder, or its adapter as PEFT's."""
    require_compute("export")
    from trainer.run.card import write_card
    from trainer.state.results import find_results

    if best and step is not None:
        raise UserError("give either --best or --step")
    results = find_results(trainers_home(home), run)
    step, policy = _chosen(results, best, step)
    if in_fp32 and (policy or merged):
        raise UserError("--fp32 is only for the last saved step, and not with --merged")
    out = out.expanduser().resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already; name a new folder")
    make_folder(out.parent)
    lora_spec = results.lora_spec
    if lora_spec and not results.base.exists():
        raise UserError(f"{results.base} is missing; starting the trainer makes it again")
    try:
        with updating(out) as draft:
            description = results.description
            if not policy:
                export_saved_state(
                    results.state(step), description, draft, lora_spec, merged, in_fp32
                )
            elif lora_spec:
                export_policy(policy, description, draft, lora_spec, merged)
            else:
                copy_files(policy, draft)
            make_portable(draft)
            write_card(draft, results, step)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error}") from error
    emit(as_json, f"Step {step} is in {out}", run=results.run.digest, step=step, out=str(out))


def _chosen(results: "Results", best: bool, step: int | None) -> tuple[int, Path | None]:
    """A step, and its kept policy unless it is to come from the saved state."""
    from trainer.state.database import saved_step
    from trainer.state.kept import best_in, kept_in

    name = f"run {results.run.digest}"
    if results.only_generates:
        raise UserError(f"{name} only generates, and so has no weights of its own")
    if best:
        found = best_in(results.checkpoints)
        if not found:
            raise UserError(f"{name} has no best step, which needs keep.best and held-out tasks")
        return found.step, results.checkpoints / f"best-{found.step}"
    saved = saved_step(results.database)
    kept = kept_in(results.checkpoints)
    if saved and step in (None, saved):
        return saved, None
    if step is None:
        raise UserError(f"{name} has saved no step yet")
    if step not in kept:
        available = {*kept, saved} if saved else set(kept)
        steps = ", ".join(map(str, sorted(available))) or "none"
        raise UserError(f"{name} has not kept step {step}, but {steps}; see keep.every")
    return step, kept[step]
