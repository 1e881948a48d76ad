"""`intellect-trainer rollouts`: what the model wrote."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from node.cli.command import HomeOption, JsonOption, make_folder, require_compute
from node.errors import UserError, cause_of
from node.protocol.fields import short
from node.protocol.run import recipe_of
from node.runtime.files import writing_atomically
from node.runtime.output import emit, quoted
from trainer.cli.results import RunOption, trainers_home

Group = list[dict[str, Any]]
_SHOWN = 3
_WRITTEN_AT_ONCE = 64


def rollouts(
    run: RunOption = None,
    step: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Default: the last; with --out or --json, all."),
    ] = None,
    worker: Annotated[
        str | None, typer.Option(metavar="NODE", help="Its name, its key, or its key's start.")
    ] = None,
    trained: Annotated[
        bool | None, typer.Option("--trained/--untrained", help="Default: both.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Groups. Default: 3; with --out or --json, all."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .parquet or a .jsonl file.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print or export the rollouts that a run has kept, with their rewards."""
    require_compute("rollouts")
    from trainer.state.results import find_results
    from trainer.state.transcripts import Transcripts

    if out and out.suffix.lower() not in (".parquet", ".jsonl"):
        raise UserError(f"--out takes a file that ends in .parquet or .jsonl, not {out}")
    out = out.expanduser() if out else None
    if out and out.exists():
        raise UserError(f"{out} exists already; name a new file")
    results = find_results(trainers_home(home), run)
    kept = Transcripts(results.rollouts, results.description, recipe_of(results.run))
    files = kept.files()
    if not files:
        raise UserError(f"run {short(results.run.digest)} has kept no rollouts yet")
    if not (out or as_json):
        last = max(files, key=lambda file: (file.fate != "unused", file.step))
        step = step or last.step
        limit = limit or _SHOWN
    if step and not any(file.step == step for file in files):
        raise UserError(f"step {step} is not kept; steps {files[0].step} to {files[-1].step} are")
    files = [f for f in files if step in (None, f.step) and trained in (None, f.fate == "trained")]
    groups = islice(_by(worker, kept.groups(files)), limit)
    if out:
        count = _write(groups, out)
        emit(as_json, f"Wrote {count} rollouts to {out}", out=str(out), rollouts=count)
    for group in groups:
        _print(group, as_json)


def _by(worker: str | None, groups: Iterable[Group]) -> Iterator[Group]:
    for group in groups:
        if not worker or group[0]["worker"] == worker or group[0]["key"].startswith(worker):
            yield group


def _print(group: Group, as_json: bool) -> None:
    if as_json:
        for each in group:
            emit(True, "", **each)
        return
    first = group[0]
    fate = "trained on" if first["trained"] else "not trained on"
    lines = [f"Step {first['step']}, by {first['worker']} ({short(first['key'])}), {fate}:"]
    lines += quoted(first["prompt"])
    for each in group:
        parts = ", ".join(f"{name} {part}" for name, part in each["parts"].items())
        reward = f"{each['reward']:g}"
        if parts:
            reward += f" ({parts})"
        length = f"{each['tokens']} tokens"
        if each["truncated"]:
            length += ", truncated"
        lines.append(f"Reward {reward}, {length}:")
        lines += quoted(each["completion"])
    for line in (*lines, ""):
        emit(False, line)


def _write(groups: Iterator[Group], out: Path) -> int:
    make_folder(out.parent)
    try:
        with writing_atomically(out) as file:
            write = _write_lines if out.suffix.lower() == ".jsonl" else _write_parquet
            return write(groups, file)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror or cause_of(error)}") from error


def _write_lines(groups: Iterator[Group], file: BinaryIO) -> int:
    count = 0
    for group in groups:
        for each in group:
            file.write(json.dumps(each).encode() + b"\n")
        count += len(group)
    return count


def _write_parquet(groups: Iterator[Group], file: BinaryIO) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "step": pa.int64(),
        "sample": pa.int64(),
        "policy": pa.int64(),
        "tokens": pa.int64(),
        "group": pa.string(),
        "worker": pa.string(),
        "key": pa.string(),
        "prompt": pa.string(),
        "completion": pa.string(),
        "parts": pa.string(),
        "reward": pa.float64(),
        "trained": pa.bool_(),
        "verified": pa.bool_(),
        "truncated": pa.bool_(),
        "turns": pa.list_(pa.struct({"speaker": pa.string(), "text": pa.string()})),
    }
    schema = pa.schema(columns)
    count = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while some := [each for group in islice(groups, _WRITTEN_AT_ONCE) for each in group]:
            rows = [each | {"parts": json.dumps(each["parts"])} for each in some]
            writer.write_table(pa.Table.from_pylist(rows, schema))
            count += len(rows)
    return count
