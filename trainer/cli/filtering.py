"""The offline filter: keep the tasks that a model solves sometimes, but not mostly."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from node.errors import GaveUp, UserError
from node.protocol.fields import MiB, digest_of, encode
from node.runtime.files import drop_cut_line, writing_atomically
from node.runtime.reading import read_log
from trainer.tasks.cells import cell
from trainer.tasks.problem import Problem
from trainer.tasks.rows import Row

_BATCH = 32
_MAX_NOTE_SIZE = 1 * MiB

#: The share of a task's scored samples that solve it; None if its prompt is too long.
Rate = Annotated[float, msgspec.Meta(ge=0, le=1)] | Literal["unscored"] | None
Rated = Iterator[tuple[Row, Rate]]
#: Takes some problems and the number of the first, and gives the scores that each one has.
Sample = Callable[[list[Problem], int], list[Sequence[float] | None]]

log = logging.getLogger(__name__)


class _Note(msgspec.Struct):
    """A line of the journal."""

    version: Literal[1]
    batch: str
    rates: list[Rate]


def rates_from_column(tasks: Iterable[tuple[Row, Problem]], column: str) -> Rated:
    for (place, cells), _ in tasks:
        value = cell(cells, column)
        text = str(value).strip()
        try:
            rate = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            rate = -1
        if not 0 <= rate <= 1:
            raise UserError(f"{place}: {column!r} is {value!r}; expected a share from 0 to 1")
        yield (place, cells), rate


def rates_from_model(
    tasks: Iterable[tuple[Row, Problem]], sample: Sample, settings: object, journal: Path
) -> Rated:
    """Sample the tasks. A batch is noted in `journal`, and never sampled twice in the same way."""
    drop_cut_line(journal)
    notes = read_log(journal, _MAX_NOTE_SIZE, lambda line: msgspec.convert(line, _Note))
    known = {note.batch: note.rates for note in notes}
    stream = iter(tasks)
    done = 0
    with journal.open("a") as file:
        while batch := list(islice(stream, _BATCH)):
            problems = [problem for _, problem in batch]
            name = digest_of(
                encode((settings, done, [replace(each, place="") for each in problems]))
            )
            if len(known.get(name, ())) != len(batch):
                known[name] = [*map(_rate_of, sample(problems, done))]
                note = _Note(1, name, known[name])
                print(msgspec.json.encode(note).decode(), file=file, flush=True)
                log.info("sampled %d tasks", done + len(batch))
            done += len(batch)
            yield from zip((row for row, _ in batch), known[name], strict=True)


def _rate_of(scores: Sequence[float] | None) -> Rate:
    if scores is None:
        return None
    return sum(each >= 1 for each in scores) / len(scores) if scores else "unscored"


def write_kept(rated: Rated, low: float, high: float, out: Path) -> dict[str, int]:
    counts = dict.fromkeys(("kept", "too_hard", "too_easy", "too_long"), 0)
    if out.is_file() and not _is_filtered(out):
        raise UserError(f"{out} exists already, and filter did not write it; name another file")
    with writing_atomically(out) as file:
        for (_, cells), rate in rated:
            if rate is None:
                counts["too_long"] += 1
            elif isinstance(rate, str):
                counts[rate] = counts.get(rate, 0) + 1
            elif not low <= rate <= high:
                counts["too_hard" if rate < low else "too_easy"] += 1
            else:
                counts["kept"] += 1
                file.write(json.dumps(cells | {"solve_rate": rate}, default=str).encode() + b"\n")
        if "unscored" in counts and sum(counts.values()) == counts["unscored"] + counts["too_long"]:
            raise GaveUp("no sample of any task got a score, as the reward gave only None or NaN")
    return counts


def _is_filtered(path: Path) -> bool:
    """Whether every line has what `write_kept` adds to a row."""
    with path.open("rb") as file:
        return all(b'"solve_rate": ' in line for line in file)
