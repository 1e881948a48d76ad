"""`intellect-trainer tasks` and `grade`, and the options that say how to read a source."""

import json
import os
from contextlib import closing
from typing import Annotated, Any

import typer

from node.command import JsonOption
from node.errors import UserError
from node.rewards.abilities import PluginOption, abilities_from
from node.rewards.answers import ALTERNATIVE
from node.rewards.grading import Grader
from node.rewards.sandbox import sandbox_problem
from trainer.config import SourceConfig
from trainer.tasks.problem import Problem
from trainer.tasks.schemas import cell
from trainer.tasks.sources import load_problems, read_source

SourceArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="A file, a Hugging Face data set, or a generator.")
]
PromptOption = Annotated[str | None, typer.Option(metavar="COLUMN")]
AnswerOption = Annotated[str | None, typer.Option(metavar="COLUMN")]
RewardOption = Annotated[str | None, typer.Option(metavar="NAME", help="Default: by the schema.")]
SplitOption = Annotated[str, typer.Option(metavar="NAME", help="Of a data set.")]
SubsetOption = Annotated[str | None, typer.Option(metavar="NAME", help="Of a data set.")]


def source_from(
    name: str,
    split: str,
    subset: str | None,
    prompt: str | None,
    answer: str | None,
    reward: str | None,
) -> SourceConfig:
    return SourceConfig(
        source=os.path.expanduser(name),
        split=split,
        subset=subset,
        prompt_column=prompt,
        answer_column=answer,
        reward=reward,
    )


def tasks(
    name: SourceArgument,
    prompt_column: PromptOption = None,
    answer_column: AnswerOption = None,
    reward: RewardOption = None,
    split: SplitOption = "train",
    subset: SubsetOption = None,
    plugin: PluginOption = None,
    _: JsonOption = True,
) -> None:
    """Print the tasks as they were understood, one JSON object a line."""
    source = source_from(name, split, subset, prompt_column, answer_column, reward)
    for problem in load_problems(source, 0, abilities_from(False, plugin)).problems:
        print(json.dumps(_understood(problem)))


def grade(
    name: SourceArgument,
    completions: Annotated[str, typer.Option(metavar="COLUMN", help="Holds the text to grade.")],
    prompt_column: PromptOption = None,
    answer_column: AnswerOption = None,
    reward: RewardOption = None,
    split: SplitOption = "train",
    subset: SubsetOption = None,
    plugin: PluginOption = None,
    allow_code: Annotated[bool, typer.Option("--allow-code", hidden=True)] = False,
    _: JsonOption = True,
) -> None:
    """Print each row's reward, one JSON object a line. Code is run in the sandbox."""
    source = source_from(name, split, subset, prompt_column, answer_column, reward)
    abilities = abilities_from(allow_code or not sandbox_problem(), plugin)
    with closing(Grader(abilities)) as grader:
        for number, ((place, cells), problem) in enumerate(read_source(source, 0, abilities), 1):
            if problem.reward == "code" and not abilities.code:
                raise UserError(f"{place} is a code task, but {sandbox_problem()}")
            text = _completion(cells, completions, place)
            (result,) = grader.grade(problem.reward, [text], problem.answer)
            fields = {"row": number, "reward": result or 0.0, "timed_out": result is None}
            print(json.dumps(fields), flush=True)


def _understood(problem: Problem) -> dict[str, Any]:
    turns = [{"role": r, "content": c} for r, c in (*problem.history, ("user", problem.question))]
    shown = {"prompt": turns if problem.history else problem.question, "reward": problem.reward}
    if problem.reward == "code" or "@" in problem.reward:
        return shown | {
            "tests" if problem.reward == "code" else "columns": json.loads(problem.answer)
        }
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
