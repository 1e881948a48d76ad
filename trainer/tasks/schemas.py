"""From a row, in one of the schemas that data sets are published in, to a problem."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

import msgspec
from msgspec.structs import replace as replace_field

from node.errors import UserError
from node.protocol.episodes import PYTHON
from node.protocol.run import is_plugin
from node.rewards.answers import ALTERNATIVE, boxes
from node.rewards.rewards import RewardFormula
from node.runtime.logs import warn_once
from node.runtime.nesting import shallow
from trainer.config import SourceConfig
from trainer.tasks import questions
from trainer.tasks.answers import ANSWERS, plain_answer, structure_in
from trainer.tasks.cells import Cells, NoAnswer, Unearnable, Unusable, cell, column_of, first_cell
from trainer.tasks.choices import choices_in, gold_choice, listed
from trainer.tasks.environments import EnvSpec
from trainer.tasks.guessing import REMEDY, doubt_row
from trainer.tasks.problem import ChatMessage, Problem
from trainer.tasks.programs import Program, program_in, verification_info
from trainer.tasks.rows import MAX_ROW_SIZE, DecimalComma, Row

_SUMMARY = re.compile(r"(?i)\s*(?:(?:grand |sub-? ?)?totals?|sum|average|mean|count)\s*:?\s*")
_IMAGE = re.compile(r"<image[_ ]?\d*>|<img_\d+>")
_TRUTH_VALUES = {"true": ("True", "Yes"), "false": ("False", "No")}


def understand(
    row: Row,
    source: SourceConfig,
    formula: RewardFormula,
    env: EnvSpec | None,
    columns: Sequence[str],
) -> Problem:
    """The problem in a row. Raises `Unusable` or `Unearnable` for a row that is no task.

    Users' code gets None for each of the source's `columns` that the row lacks.
    """
    place, cells = row
    try:
        if env:
            problem = _episode(place, shallow(cells), source, formula, env, columns)
        else:
            problem = _problem(place, shallow(cells), source, formula, columns)
        whole = problem.episode.row if problem.episode else problem.columns
        sizes = [len(text.encode()) for text in (problem.question, problem.answer, whole)]
        if sizes[0] + max(sizes[1:]) > MAX_ROW_SIZE:
            raise ValueError(f"the task is over {MAX_ROW_SIZE} bytes long")
    except Unearnable:
        raise
    except RecursionError:
        raise UserError(f"{place}: its code is nested too deeply for Python") from None
    except ValueError as error:
        raise UserError(f"{place}: {error}") from error
    return problem


def _episode(
    place: str,
    cells: Cells,
    source: SourceConfig,
    formula: RewardFormula,
    env: EnvSpec,
    columns: Sequence[str],
) -> Problem:
    """An episode needs an answer only if nothing else gives a reward, and may have no question."""
    if source.system is None and env.traits.instructions:
        source = replace_field(source, system=env.traits.instructions)
    if source.has_own_rows and not cells["prompt"]:
        if not (env.traits.has_reward or formula.plugins):
            raise UserError(
                f"{source.environment_name} has no get_reward; name a reward in the config"
            )
        system = (ChatMessage("system", cells["system"]),) if cells.get("system") else ()
        problem = questions.styled(Problem("", "", "", history=system, place=place), source)
        row = json.dumps(cells | {"prompt": [{"role": "user", "content": ""}]})
    else:
        try:
            problem = _problem(place, cells, source, formula, columns, env.traits.has_reward)
        except NoAnswer as error:
            if not (formula.built_in or source.environment_name == PYTHON):
                raise Unearnable(
                    f"{source.environment_name} has no get_reward, and {error}"
                ) from error
            raise
        name = questions.prompt_column(cells, source)
        row = _row_for_code(cells, name, columns)
        # What the environment adds follows at once, as in TRL, so the space at the end matters.
        asked = questions.as_messages(cell(cells, name))
        asked = asked[-1].get("content") if isinstance(asked, list) else asked
        if (
            isinstance(asked, str)
            and not source.verbatim
            and problem.question.endswith(asked.rstrip())
        ):
            blanks = asked.removeprefix(asked.rstrip())
            problem = replace(problem, question=problem.question + blanks)
    if is_plugin(problem.grader):  # Only the owner runs those.
        problem = replace(problem, grader="", answer="")
    return env.around(replace(problem, columns=row if formula.plugins else ""), row)


def _problem(
    place: str,
    cells: Cells,
    source: SourceConfig,
    formula: RewardFormula,
    columns: Sequence[str],
    has_reward: bool = False,
) -> Problem:
    if not source.verbatim:
        _leave_out_summary(cells, source)
    name = questions.prompt_column(cells, source)
    prompt = "\n".join(turn.content for turn in questions.turns_in(cells, name))
    row = _row_for_code(cells, name, columns) if formula.plugins else ""
    needs_answer = bool(formula.built_in or not (formula.plugins or has_reward))
    program = choices = None
    try:
        info = None if source.answer_column else verification_info(cells)
        if info is not None:
            cells = cells | {"verification_info": info}  # So that it is decoded once.
        choices = choices_in(cells, prompt, first_cell(cells, _answer_columns(source)))
        program = _program(cells, source, prompt, formula.built_in)
    except (ValueError, Unusable):
        if needs_answer:  # A reward function may mean anything by such columns.
            raise
    more = [listed(choices, prompt)] if choices else []
    problem = questions.asked(cells, source, more + (program.hints if program else []))
    for unused in questions.unused_columns(cells, source, problem, bool(choices)):
        text = f"the column {unused!r} looks like a part of the question, but is not in the prompt"
        warn_once(f"{text}; if the model should see it, add it there", place)
    is_guessed = needs_answer and not formula.built_in
    problem = replace(problem, place=place, columns=row, is_guessed=is_guessed)
    if not needs_answer:
        return replace(problem, grader=next((p.label for p in formula.plugins), ""), answer=row)
    if program:
        if formula.built_in not in (None, "code"):
            raise ValueError(f"this is a code task, and the reward is {formula.built_in!r}")
        tests = msgspec.json.encode(program.tests).decode()
        return replace(problem, grader="code", answer=tests, gold=program.reference)
    if _IMAGE.search(prompt):
        raise Unusable("its question is about an image")
    answer, worked = _answer(cells, source, choices or {}, is_guessed)
    if is_guessed and not choices:
        doubt_row(answer, prompt, cells)
    return replace(problem, grader=formula.built_in or "math", answer=answer, gold=worked)


def _leave_out_summary(cells: Cells, source: SourceConfig) -> None:
    """A spreadsheet's last row has the word in its first cell, which need not be the prompt's."""
    first = next((each for each in cells.values() if each not in (None, "")), None)
    if isinstance(first, str) and _SUMMARY.fullmatch(first):
        prompts = [cell(cells, name) for rank in questions.prompt_columns(source) for name in rank]
        if all(each in (None, first) or str(each).isdigit() for each in prompts):
            raise Unusable(f"{first.strip()!r} sums up the table")


def _program(cells: Cells, source: SourceConfig, prompt: str, grader: str | None) -> Program | None:
    program = None if source.answer_column else program_in(cells, prompt)
    if program is None and grader == "code":
        column = column_of(
            cells, (source.answer_column or "test_cases",), "answer_column", NoAnswer
        )
        return program_in(cells, prompt, column)
    return program


def _row_for_code(cells: Cells, name: str, columns: Sequence[str]) -> str:
    """The row as JSON, with a `prompt` as TRL has it: text, or messages with role and content."""
    prompt = cell(cells, name)
    if name == "conversations":
        prompt = [turn.as_message() for turn in questions.turns_in(cells, name)]
    absent = {each: None for each in columns if each not in cells}
    return json.dumps(cells | absent | {"prompt": questions.as_messages(prompt)}, default=str)


def _answer_columns(source: SourceConfig) -> tuple[str, ...]:
    return (source.answer_column,) if source.answer_column else ANSWERS


def _answer(
    cells: Cells, source: SourceConfig, choices: dict[str, str], is_guessed: bool
) -> tuple[str, str | None]:
    """The gold, and the worked solution if there is one."""
    info = None if source.answer_column else verification_info(cells)
    if info is not None:
        name = "ground_truth"
        value = info.get(name)
    else:
        name = column_of(cells, _answer_columns(source), "answer_column", NoAnswer)
        value = cell(cells, name)
    if choices:
        return gold_choice(value, choices, name), None
    if isinstance(value, DecimalComma) and re.fullmatch(r"[-\d\s]+,\d+\s*", value):
        value = DecimalComma("".join(value.split()))
    value = structure_in(value)
    if isinstance(value, dict) and "target" in value:
        others = [key for key, each in value.items() if key != "target" and each is not None]
        if others and is_guessed:
            raise Unearnable(f"its gold has {others[0]!r}, which nothing would check; {REMEDY}")
        value = structure_in(value["target"])
    if isinstance(value, list) and str(cell(cells, "is_multiple_answer")).lower() == "true":
        return ", ".join(plain_answer(each, name) for each in value), None
    if spellings := _TRUTH_VALUES.get(str(value).strip().lower()):
        return ALTERNATIVE.join(spellings), None
    gold = plain_answer(value, name)
    texts = [each for each in (value, cell(cells, "solution")) if isinstance(each, str)]
    worked = (text for text in texts if boxes(text) or re.search(r"\n(####|A:)", text))
    return gold, next(worked, None)
