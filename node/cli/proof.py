"""`intellect-node verify` and `calibrate`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import tomli_w
import typer

from node.cli.command import JsonOption, require_compute
from node.cli.options import (
    AllowCodeOption,
    EngineOption,
    PluginOption,
    TensorParallelOption,
    engine_from,
)
from node.compute.launch import start_calibration, start_compute
from node.errors import UserError
from node.protocol.run import Precision
from node.rewards.abilities import abilities_from
from node.runtime.child import Child
from node.runtime.output import emit


def verify(
    path: Annotated[Path, typer.Argument(metavar="FILE")],
    model: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The checkpoint. Default: the one kept beside FILE."),
    ] = None,
    allow_code: AllowCodeOption = False,
    plugin: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay the evidence of a slash. Exits with 1 if the accused's work passes the checks."""
    require_compute("verify")
    from node.proof.evidence import open_evidence

    exhibit = asyncio.run(open_evidence(path))
    charge, folder = exhibit.charge, model or path.parent / exhibit.manifest.digest
    exhibit.check_model(folder)
    abilities, used = abilities_from(allow_code, plugin), exhibit.file.assignments
    for source in exhibit.recipe.sources:
        if (lack := abilities.lacks(source)) and any(a.grader == source.reward for a in used):
            raise UserError(f"cannot regrade this evidence: {lack}")
    with Child(start_compute, exhibit.recipe, None, abilities) as child:
        (replayed,) = child.remote.checker.validate(folder, [exhibit.file], charge.thresholds)
    findings = exhibit.of_the_accused(replayed)
    for slot, finding in findings.items():
        cause = "" if finding.judgement == "accepted" else f" ({finding})"
        fields = msgspec.to_builtins(msgspec.structs.replace(finding, witnesses=()))
        emit(as_json, f"slot {slot}: {finding.judgement}{cause}", slot=slot, **fields)
    judgements = {finding.judgement for finding in findings.values()}
    outcome = next((each for each in ("fraud", "inconclusive") if each in judgements), "accepted")
    text = f"Run {exhibit.run.digest} slashed the key {charge.accused} for {charge.reason}. "
    fields = {"run": exhibit.run.digest, "accused": charge.accused, "reason": charge.reason}
    emit(as_json, f"{text}The replay finds: {outcome}.", outcome=outcome, **fields)
    sys.exit(outcome == "accepted")


def calibrate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    precision: Precision = "bf16",
    groups: Annotated[int, typer.Option(min=1, metavar="N", help="Of four samples each.")] = 16,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="In each sample.")] = 128,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    check_on_cpu: Annotated[
        bool, typer.Option("--check-on-cpu", help="Measure the noise between GPU and CPU.")
    ] = False,
    engine: EngineOption = "auto",
    tensor_parallel: TensorParallelOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Measure the honest noise of a model on this machine, and suggest thresholds for a run."""
    require_compute("calibrate")
    from node.proof.thresholds import PROFILES, judge, suggest, worst_of

    choice = engine_from(engine, tensor_parallel)
    with Child(start_calibration, model, precision, tokens) as child:
        assigned = child.remote.generate(choice, groups, seed)
        child.restart()
        honest = child.remote.measure(assigned, check_on_cpu)
    passed = sum(judge(*each, PROFILES[precision]).judgement == "accepted" for each in honest)
    worst, thresholds = msgspec.to_builtins((worst_of(honest), suggest(honest)))
    if as_json:
        emit(True, "", groups=groups, accepted=passed, worst=worst, thresholds=thresholds)
        return
    print(f"# {passed} of {groups} groups pass the built-in {precision} profile on {choice.name}.")
    print("# Worst:", ", ".join(f"{name} {value:.2g}" for name, value in worst.items()))
    print(tomli_w.dumps({"verification": {"thresholds": thresholds}}), end="")
