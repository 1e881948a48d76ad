"""`intellect-trainer tasks` and `grade`, and the options that say how to read a source."""

import json
import os
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer

from node.cli.command import JsonOption, takes
from node.cli.options import PluginOption
from node.errors import UserError
from node.protocol.run import is_plugin
from node.rewards.abilities import abilities_from
from node.rewards.answers import ALTERNATIVE
from node.rewards.grading import Graders
from node.rewards.sandbox import sandbox_problem
from trainer.config import SourceConfig
from trainer.tasks.problem import Problem
from trainer.tasks.schemas import cell
from trainer.tasks.sources import load_problems, read_source

SourceArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="A file, a Hugging Face data set, or a generator.")
]


@dataclass(frozen=True)
class Reading:
    """How to read a source."""

    prompt_column: Annotated[str | None, typer.Option(metavar="COLUMN")] = None
    answer_column: Annotated[str | None, typer.Option(metavar="COLUMN")] = None
    reward: Annotated[str | None, typer.Option(metavar="NAME", help="Default: by schema.")] = None
    split: Annotated[str, typer.Option(metavar="NAME", help="Of a data set.")] = "train"
    subset: Annotated[str | None, typer.Option(metavar="NAME", help="Of a data set.")] = None
    plugin: PluginOption = None

    def source(self, name: str) -> SourceConfig:
        keys = {key: value for key, value in asdict(self).items() if key != "plugin"}
        return SourceConfig(source=os.path.expanduser(name), **keys)


@takes("reading", Reading)
def tasks(name: SourceArgument, reading: Reading, _: JsonOption = True) -> None:
    """Print the tasks as they were understood, one JSON object a line."""
    abilities = abilities_from(False, reading.plugin)
    for problem in load_problems(reading.source(name), 0, abilities).problems:
        print(json.dumps(_understood(problem)))


@takes("reading", Reading)
def grade(
    name: SourceArgument,
    completions: Annotated[str, typer.Option(metavar="COLUMN", help="Holds the text to grade.")],
    reading: Reading,
    allow_code: Annotated[bool, typer.Option("--allow-code", hidden=True)] = False,
    _: JsonOption = True,
) -> None:
    """Print each row's reward, one JSON object a line. Code is run in the sandbox."""
    abilities = abilities_from(allow_code or not sandbox_problem(), reading.plugin)
    rows = read_source(reading.source(name), 0, abilities)
    with closing(Graders(abilities)) as graders:
        for number, ((place, cells), problem) in enumerate(rows, 1):
            if problem.grader == "code" and not abilities.code:
                raise UserError(f"{place} is a code task, but {sandbox_problem()}")
            text = _completion(cells, completions, place)
            (result,) = graders.grade(problem.grader, [text], problem.answer)
            fields = {"row": number, "reward": result or 0.0, "timed_out": result is None}
            print(json.dumps(fields), flush=True)


def _understood(problem: Problem) -> dict[str, Any]:
    turns = [{"role": r, "content": c} for r, c in (*problem.history, ("user", problem.question))]
    shown = {"prompt": turns if problem.history else problem.question, "reward": problem.grader}
    if problem.grader == "code":
        return shown | {"tests": json.loads(problem.answer)}
    if is_plugin(problem.grader):
        return shown | {"columns": json.loads(problem.answer)}
    answers = problem.answer.split(ALTERNATIVE)
    return shown | {"answer": answers if len(answers) > 1 else answers[0]}


def _completion(cells: dict[str, Any], column: str, place: str) -> str:
    value = cell(cells, column)
    if value is None and cell(dict.fromkeys(cells, True), column.partition(".")[0]) is None:
        raise UserError(f"{place}: no column {column!r} among {[*cells]}")
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")
    if isinstance(value, dict | list) or (value is None and "." in column and column not in cells):
        raise UserError(f"{place}: {column!r} is not text; a dot reaches into an object, as in a.b")
    return "" if value is None else str(getattr(value, "text", value))
