"""`intellect-trainer tasks` and `grade`, and the options that say how to read a source."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from node.cli.command import JsonOption, takes
from node.cli.options import PluginOption
from node.errors import GaveUp, UserError
from node.protocol.chat import THINK
from node.protocol.episodes import library_of, runs_code
from node.protocol.run import is_plugin
from node.rewards.answers import ALTERNATIVE
from node.rewards.calling import TrainerState
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders
from node.rewards.inputs import DecodedGroup
from node.rewards.pool import TimedOut
from node.rewards.rewards import Rewards
from node.rewards.sandbox import sandbox_problem
from node.rewards.scores import RewardFailed
from node.runtime.nesting import parse_json
from trainer.config import GradingConfig, SourceConfig
from trainer.run.launch import load_tokenizer
from trainer.tasks.cells import cell
from trainer.tasks.chat.template import ChatTemplate
from trainer.tasks.chat.thinking import thinking_of
from trainer.tasks.environments import owners_capabilities
from trainer.tasks.gold import faults_of
from trainer.tasks.problem import Problem
from trainer.tasks.rewards import owners_rewards
from trainer.tasks.sources import load_problems, read_numbered
from trainer.toml_tables import convert

_PLAIN_KEYS = (
    "prompt_column",
    "answer_column",
    "split",
    "subset",
    "system",
    "opening",
    "environment",
)

log = logging.getLogger(__name__)

SourceArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="A file, a Hugging Face data set, or a generator.")
]


@dataclass(frozen=True)
class SourceOptions:
    """How to read a source."""

    prompt_column: Annotated[str | None, typer.Option(metavar="COLUMN")] = None
    answer_column: Annotated[str | None, typer.Option(metavar="COLUMN")] = None
    reward: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=WEIGHT]", help="Repeatable. Default: each --plugin, or by schema."
        ),
    ] = None
    split: Annotated[str, typer.Option(metavar="NAME", help="Of a data set.")] = "train"
    subset: Annotated[str | None, typer.Option(metavar="NAME", help="Of a data set.")] = None
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None
    opening: Annotated[str | None, typer.Option(metavar="TEXT", help="Begins each reply.")] = None
    no_chat: Annotated[bool, typer.Option("--no-chat", help="Use no chat template.")] = False
    verbatim: Annotated[
        bool, typer.Option("--verbatim", help="Take each prompt exactly as it is.")
    ] = False
    template: Annotated[
        str | None, typer.Option(metavar="JSON", help="Options and tools for the chat template.")
    ] = None
    environment: Annotated[
        str | None, typer.Option(metavar="NAME", help="Runs each task as an episode.")
    ] = None
    environment_options: Annotated[str | None, typer.Option(metavar="JSON")] = None
    plugin: PluginOption = None

    def capabilities(self, allow_code: bool, *names: str) -> Capabilities:
        """What a command needs for its sources, which have these `names`."""
        sources = [self.source(name, names) for name in names]
        return owners_capabilities(sources, allow_code, self.plugin)

    def source(self, name: str, others: Sequence[str] = ()) -> SourceConfig:
        """One source's config. `others` are the command's other sources, which may be plug-ins."""
        given = (text.rpartition(":")[2] for text in self.plugin or () if not library_of(text))
        taken = (name, *others, self.environment)
        rewards = self.reward or [each for each in given if each not in taken]
        keys = {key: value for key, value in asdict(self).items() if key in _PLAIN_KEYS}
        keys |= {"source": os.path.expanduser(name), "chat": False if self.no_chat else None}
        keys["verbatim"] = self.verbatim or None
        try:
            if len(rewards) == 1 and "=" not in rewards[0]:
                keys["reward"] = rewards[0]
            elif rewards:
                pairs = (each.partition("=") for each in rewards)
                keys["rewards"] = {name: float(weight or 1) for name, _, weight in pairs}
            for key in ("template", "environment_options"):
                keys[key] = getattr(self, key) and parse_json(getattr(self, key))
        except ValueError as error:
            raise UserError(
                f"--reward takes NAME or NAME=WEIGHT, and other options JSON: {error}"
            ) from error
        return convert(keys, SourceConfig, Path("options"))


@takes("source_options", SourceOptions)
def tasks(
    name: SourceArgument,
    source_options: SourceOptions,
    check: Annotated[
        bool, typer.Option("--check", help="Print only the tasks that nothing earns, or anything.")
    ] = False,
    _: JsonOption = True,
) -> None:
    """Print the tasks as they were understood, one JSON object a line."""
    needs_sandbox = check or runs_code(source_options.source(name).environment_name or "")
    capabilities = source_options.capabilities(needs_sandbox and not sandbox_problem(), name)
    problems = load_problems(source_options.source(name), 0, capabilities).problems
    if check:
        sys.exit(_check(problems, capabilities))
    for problem in problems:
        print(json.dumps(_understood(problem)))


def _check(problems: Iterable[Problem], capabilities: Capabilities) -> bool:
    """Whether any task has a fault."""
    count = faulty = 0
    with closing(Graders(capabilities)) as graders:
        for problem in problems:
            _refuse_without_sandbox(problem, capabilities)
            if not problem.grader or is_plugin(problem.grader):
                raise UserError("--check is for the built-in graders; use 'grade' on your own")
            count += 1
            if faults := [each.text for each in faults_of(problem, graders)]:
                faulty += 1
                print(json.dumps({"place": problem.place, "faults": faults}), flush=True)
    log.info("%d of %d tasks pass the check of golds", count - faulty, count)
    return bool(faulty)


@takes("source_options", SourceOptions)
def grade(
    name: SourceArgument,
    completions: Annotated[str, typer.Option(metavar="COLUMN", help="Holds the text to grade.")],
    source_options: SourceOptions,
    model: Annotated[
        str | None, typer.Option(help="Gives completion_ids, and the marks of thinking.")
    ] = None,
    allow_code: Annotated[bool, typer.Option("--allow-code", hidden=True)] = False,
    _: JsonOption = True,
) -> None:
    """Print each row's reward, one JSON object a line. Code is run in the sandbox."""
    if source_options.source(name).environment_name:
        raise UserError("an episode cannot be graded from a text; use 'try' or 'eval'")
    capabilities = source_options.capabilities(allow_code or not sandbox_problem(), name)
    source = source_options.source(name)
    tokenizer = load_tokenizer(model) if model else None
    marks = thinking_of(ChatTemplate(tokenizer)) if tokenizer else THINK
    has_graded = False
    with closing(owners_rewards([source], capabilities, GradingConfig())) as rewards:
        for number, (place, cells), problem in read_numbered(source, 0, capabilities):
            _refuse_without_sandbox(problem, capabilities)
            text = _completion(cells, completions, place)
            if tokenizer:
                ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            else:
                ids = cell(cells, "completion_ids")
            tokens = [ids] if isinstance(ids, list) else []
            graded = _graded(rewards, problem, DecodedGroup([text], tokens, problem.opening, marks))
            print(json.dumps({"row": number} | graded), flush=True)
            has_graded |= "error" not in graded
    if not has_graded:
        raise GaveUp("grading failed on every row")


def _graded(rewards: Rewards, problem: Problem, group: DecodedGroup) -> dict[str, Any]:
    """What is printed of a group of one completion."""
    try:
        scores = rewards.score(problem.grading_spec(), group, TrainerState(0, 1))
    except RewardFailed as error:
        log.warning("%s", error)
        return {"reward": None, "timed_out": isinstance(error, TimedOut), "error": str(error)}
    result = scores.result
    fields: dict[str, Any] = {"reward": scores.totals[0], "timed_out": scores.timed_out[0]}
    if len(result.parts) > 1:
        fields["parts"] = result.parts_of(0)
    if logged := dict(result.metrics) | result.extras_of(0):
        fields["logged"] = logged
    return fields


def _refuse_without_sandbox(problem: Problem, capabilities: Capabilities) -> None:
    if problem.grader == "code" and not capabilities.code:
        raise UserError(f"{problem.place} is a code task, but {sandbox_problem()}")


def _understood(problem: Problem) -> dict[str, Any]:
    last = problem.asker._replace(content=problem.question)
    turns = [turn.as_message() for turn in (*problem.history, last)]
    shown = {"prompt": turns if problem.history else problem.question, "reward": problem.grader}
    more = {"opening": problem.opening, "template": json.loads(problem.options)}
    shown |= {name: value for name, value in more.items() if value}
    if episode := problem.episode:
        shown |= {"environment": episode.environment, "row": json.loads(episode.row)}
    if not problem.grader:
        return shown | {"reward": shown["environment"]}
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
