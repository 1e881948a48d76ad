"""From a config's source to its problems: built in, a generator, a file, or a data set."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from node.errors import UserError
from node.rewards.capabilities import Capabilities
from node.rewards.plugins import Plugin
from node.runtime.files import hash_file
from trainer.config import BUILT_IN_TASKS, SourceConfig
from trainer.tasks import built_in
from trainer.tasks.cells import Unearnable, Unusable
from trainer.tasks.environments import env_spec_of
from trainer.tasks.guessing import Guess
from trainer.tasks.left_out import LeftOut
from trainer.tasks.problem import Problem, ProblemSet
from trainer.tasks.questions import prompt_columns, styled
from trainer.tasks.rewards import formula_of
from trainer.tasks.rows import SUFFIXES, Row, read_rows
from trainer.tasks.schemas import understand

# Each row is filled up to all of them. A spreadsheet has room for this many.
_MAX_COLUMNS = 16_384


def load_problems(
    source: SourceConfig, seed: int, capabilities: Capabilities, by_owner: bool = False
) -> ProblemSet:
    """A source's problems. `by_owner` says who will grade them."""
    if source.source not in BUILT_IN_TASKS:
        read = (each for _, each in read_source(source, seed, capabilities))
        return ProblemSet(read, has_episodes=bool(source.environment_name))
    match source.source:
        case "lookup":
            found = built_in.lookup(seed)
        case "tiny":
            found = built_in.tiny()
        case _:
            found = built_in.tiny_long()
    formula = formula_of(source, capabilities)
    env = env_spec_of(source, capabilities)

    def adapted(number: int, problem: Problem) -> Problem:
        row = json.dumps({"prompt": problem.question, "answer": problem.answer})
        own = "" if env and env.traits.has_reward else problem.grader
        place = f"{source.source}, row {number}"
        grader = formula.built_in or own
        columns = row if formula.plugins else ""
        problem = styled(replace(problem, grader=grader, place=place, columns=columns), source)
        if formula.plugins and not by_owner:
            problem = replace(problem, grader=formula.plugins[0].label, answer=row)
        return env.around(problem, row) if env else problem

    problems = [adapted(number, each) for number, each in enumerate(found.problems, 1)]
    return ProblemSet(problems, has_episodes=True) if env else replace(found, problems=problems)


def read_source(
    source: SourceConfig, seed: int, capabilities: Capabilities
) -> Iterator[tuple[Row, Problem]]:
    return ((row, problem) for _, row, problem in read_numbered(source, seed, capabilities))


def read_numbered(
    source: SourceConfig, seed: int, capabilities: Capabilities
) -> Iterator[tuple[int, Row, Problem]]:
    """Each task with its row and that row's number, from 1. Those that are left out count too."""
    formula = formula_of(source, capabilities)
    env = env_spec_of(source, capabilities)
    rows: Iterable[Row] = _rows(source, seed, capabilities)
    columns: Sequence[str] = ()
    if formula.plugins or (env and not source.has_own_rows):
        if _is_file(source.source) and not os.path.isfile(source.source):
            rows = [*rows]  # A pipe can be read only once.
        columns = _columns_of(rows)
        rows = rows if isinstance(rows, list) else _rows(source, seed, capabilities)
    left_out = LeftOut()
    guess = Guess()
    kept = 0
    for number, row in enumerate(rows, 1):
        try:
            problem = understand(row, source, formula, env, columns)
        except (Unearnable, Unusable) as why:
            left_out.add(row[0], why, kept)
        else:
            kept += 1
            guess.see(problem)
            yield number, row, problem
    left_out.report(kept)
    if not kept:
        raise UserError(f"{source.source or source.environment_name} holds no tasks")
    guess.conclude()


def _columns_of(rows: Iterable[Row]) -> list[str]:
    columns: dict[str, None] = {}
    for place, cells in rows:
        columns |= dict.fromkeys(cells)
        if len(columns) > _MAX_COLUMNS:
            raise UserError(f"{place}: the rows have over {_MAX_COLUMNS} columns between them")
    return [*columns]


def hash_source(source: SourceConfig, seed: int, capabilities: Capabilities) -> str:
    """Stands for what a source holds, however a release would understand that."""
    name = source.source
    if name in BUILT_IN_TASKS or source.has_own_rows:
        return name
    if _is_file(name) and not any(each.name == name for each in capabilities.generators):
        with suppress(OSError):  # Reading the tasks will say what is wrong.
            if os.path.isfile(name):
                return hash_file(Path(name))
        return secrets.token_hex()  # A pipe can be read only once.
    digest = hashlib.sha256()
    for _, row in _rows(source, seed, capabilities):
        digest.update(json.dumps(row, default=str, skipkeys=True).encode())
    return digest.hexdigest()


def _is_file(name: str) -> bool:
    return (os.path.exists(name) or name.lower().endswith(SUFFIXES)) and not os.path.isdir(name)


def _rows(source: SourceConfig, seed: int, capabilities: Capabilities) -> Iterator[Row]:
    name = source.source
    env = env_spec_of(source, capabilities) if source.has_own_rows else None
    if env:
        return (
            (f"{source.environment_name}, row {n}", row) for n, row in enumerate(env.rows(seed), 1)
        )
    if generator := next((each for each in capabilities.generators if each.name == name), None):
        return _generated(generator, seed)
    if _is_file(name):
        return read_rows(Path(name), prompt_columns(source))
    return _data_set(source)


def _generated(generator: Plugin, seed: int) -> Iterator[Row]:
    for number, row in enumerate(generator.load()(seed), 1):
        if not isinstance(row, dict):
            raise UserError(f"{generator.name}, row {number}: a generator must yield dicts")
        yield f"{generator.name}, row {number}", row


def _data_set(source: SourceConfig) -> Iterator[Row]:
    name = source.source
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # It would report even a folder's load.
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name!r} is not a file; to read Hugging Face data sets and folders, "
            "install intellect-node[datasets]"
        ) from None
    datasets.disable_progress_bars()
    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            rows = datasets.load_from_disk(name)
            rows = rows[source.split] if isinstance(rows, datasets.DatasetDict) else rows
        else:
            rows = datasets.load_dataset(name, source.subset, split=source.split)
    except Exception as error:  # The library's errors have no common base.
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"cannot load split {source.split!r} of {name!r}, which is not a file: {cause}"
        ) from error
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", row
