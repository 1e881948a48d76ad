"""`intellect-node verify` and `calibrate`."""

import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import tomli_w
import typer

from node.cli.command import JsonOption, require_compute, takes
from node.cli.options import AllowCodeOption, DeviceOptions, EngineOptions, PluginOption
from node.compute.launch import start_calibration, start_compute
from node.errors import UserError
from node.proof.calibration import means_of, suggest, worst_of
from node.proof.thresholds import PROFILES, at_temperature, judge
from node.protocol.findings import FEWEST_MARGINAL, Finding
from node.protocol.run import Precision
from node.rewards.capabilities import capabilities_from
from node.runtime.child import Child
from node.runtime.hardware import computes_on_gpu
from node.runtime.output import emit

if TYPE_CHECKING:
    from node.proof.evidence import EvidenceItem


@takes("computing", DeviceOptions)
def verify(
    path: Annotated[Path, typer.Argument(metavar="FILE")],
    computing: DeviceOptions,
    model: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="A checkpoint; may be repeated. Default: those kept beside FILE."
        ),
    ] = None,
    allow_code: AllowCodeOption = False,
    plugin: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay the evidence of a slash. Exits with 1 if the accused's work passes the checks."""
    require_compute("verify")
    from node.proof.evidence import ReplayResult, open_evidence

    choice = computing.choose()
    items = asyncio.run(open_evidence(path))
    last = items[-1]
    folders, missing = _find_checkpoints(items, path, model or [])
    capabilities = capabilities_from(allow_code, plugin)
    used = {each.grader for item in items for each in item.file.assignments}
    for source in last.recipe.sources:
        lack = capabilities.lacks(source)
        if lack and source.reward in used:
            raise UserError(f"cannot regrade this evidence: {lack}")
    result = ReplayResult()
    with Child(start_compute, last.recipe, choice, capabilities) as child:
        for item in items:
            folder = folders.get(item.manifest.digest)
            if folder is None:
                result.skip()
                continue
            rules = item.accusation.thresholds
            (replayed,) = child.remote.checker.validate(folder, [item.file], rules)
            findings = item.of_the_accused(replayed)
            result.add(item, findings)
            _show(item, findings, item is not last, as_json)
    run = last.run.digest
    accusation = last.accusation
    text = f"Run {run} slashed the key {accusation.accused} for {accusation.reason}. "
    if result.marginal:
        text += f"Marginal groups: {result.marginal}, and {FEWEST_MARGINAL} confirm a slash. "
    if missing:
        text += f"Checkpoints that are missing, so that strikes were left out: {len(missing)}. "
    emit(
        as_json,
        f"{text}The replay finds: {result.outcome}.",
        outcome=result.outcome,
        run=run,
        accused=accusation.accused,
        reason=accusation.reason,
        marginal=result.marginal,
        missing=missing,
    )
    sys.exit(1 if result.outcome == "accepted" else 0)


def _find_checkpoints(
    items: list["EvidenceItem"], path: Path, given: list[Path]
) -> tuple[dict[str, Path], list[str]]:
    """Folders by manifest, and the manifests that have none. Only the slash's own is a must."""
    *earlier, last = items
    folders = {last.manifest.digest: last.find_checkpoint(path, given)}
    missing: list[str] = []
    for item in earlier:
        manifest = item.manifest.digest
        if manifest not in folders and manifest not in missing:
            try:
                folders[manifest] = item.find_checkpoint(path, given)
            except UserError as error:
                print(f"warning: cannot replay an earlier strike: {error}", file=sys.stderr)
                missing.append(manifest)
    return folders, missing


def _show(item: "EvidenceItem", findings: dict[int, Finding], earlier: bool, as_json: bool) -> None:
    place = {"step": item.step, "submission": item.accusation.submission, "earlier": earlier}
    prefix = f"earlier, step {item.step + 1}, " if earlier else ""
    for slot, finding in findings.items():
        cause = "" if finding.judgement == "accepted" else f" ({finding})"
        fields = msgspec.to_builtins(msgspec.structs.replace(finding, witnesses=()))
        del fields["logprobs"]
        text = f"{prefix}slot {slot}: {finding.judgement}{cause}"
        emit(as_json, text, slot=slot, **fields, **place)


@takes("computing", EngineOptions)
def calibrate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    computing: EngineOptions,
    precision: Annotated[
        Precision | None, typer.Option(help="The run's. Default: fp16 with a GPU, or else fp32.")
    ] = None,
    groups: Annotated[int, typer.Option(min=1, metavar="N", help="Of four samples each.")] = 16,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="In each sample.")] = 128,
    temperature: Annotated[float, typer.Option(metavar="T", help="The run's.")] = 1.0,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    check_on_cpu: Annotated[
        bool, typer.Option("--check-on-cpu", help="Measure the noise between GPU and CPU.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Measure the honest noise of a model on this machine, and suggest thresholds for a run."""
    require_compute("calibrate")
    if not 0.01 <= temperature <= 100:
        raise UserError("--temperature takes a number from 0.01 to 100")
    choice = computing.choose_engine()
    # As a run chooses by default. Thresholds of a coarser precision would let forgeries through.
    precision = precision or ("fp16" if computes_on_gpu() else "fp32")
    with Child(start_calibration, model, precision, choice, temperature, seed) as child:
        assigned = child.remote.generate(groups, tokens)
        if choice.name == "vllm":
            child.restart()
        sample = child.remote.check(assigned, check_on_cpu)
    honest = sample.honest[:groups]
    profile = at_temperature(PROFILES[precision], temperature)
    passed = sum(
        judge(statistics, length, profile).judgement == "accepted" for statistics, length in honest
    )
    worst = msgspec.to_builtins(worst_of(honest))
    means = msgspec.to_builtins(means_of(honest))
    thresholds = msgspec.to_builtins(suggest(sample))
    if as_json:
        emit(
            True,
            "",
            groups=groups,
            accepted=passed,
            worst=worst,
            means=means,
            thresholds=thresholds,
        )
        return
    print(f"# {passed} of {groups} groups pass the built-in {precision} profile on {choice.name}.")
    print("# Worst:", ", ".join(f"{name} {value:.2g}" for name, value in worst.items()))
    terms = (f"{name} {m['bias']:.2g} +- {m['spread']:.2g}/sqrt(n)" for name, m in means.items())
    print("# Over n tokens:", ", ".join(terms))
    print(tomli_w.dumps({"verification": {"thresholds": thresholds}}), end="")
