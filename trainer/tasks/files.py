"""A user's JSONL file of math problems."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from node.errors import UserError
from node.protocol.fields import MiB
from trainer.tasks.problem import Problem, ProblemSet

MAX_ROW_SIZE = 1 * MiB
_QUESTION_KEYS = ("prompt", "question", "problem")
_ANSWER_KEYS = ("answer", "ground_truth")


def read_problems(path: Path) -> ProblemSet:
    problems = [_problem(line, f"{path}, line {number}") for number, line in _lines(path)]
    if not problems:
        raise UserError(f"{path} holds no tasks")
    return ProblemSet(problems, "math", max_tokens=1024)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            wide = file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
                if len(line) > MAX_ROW_SIZE:
                    raise UserError(f"{path}, line {number}: over {MAX_ROW_SIZE} characters long")
                if line.strip():
                    yield number, line
    except FileNotFoundError:
        raise UserError(f"the task file {path} does not exist") from None
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read the task file {path}: {error}") from error


def _problem(line: str, place: str) -> Problem:
    try:
        # Numbers stay as they were written: through a float, 0.10 and 1e21 would change.
        row = json.loads(line, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise UserError(f"{place}: not JSON ({cause}); expected one object a line") from error
    if not isinstance(row, dict):
        raise UserError(f"{place}: expected a JSON object")
    fields = {key.strip().lower(): value for key, value in row.items()}
    question, answer = _text(fields, _QUESTION_KEYS, place), _text(fields, _ANSWER_KEYS, place)
    # GSM8K gives a worked solution, with the answer after "####".
    if not (final := answer.rpartition("####")[2].strip()):
        raise UserError(f"{place}: the answer has nothing after '####'")
    return Problem(question, final)


def _text(fields: dict[str, object], keys: tuple[str, ...], place: str) -> str:
    key = next((key for key in keys if key in fields), None)
    if key is None:
        raise UserError(f"{place}: no {' or '.join(map(repr, keys))} among the keys {[*fields]}")
    value = fields[key]
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{place}: {key!r} must be text or a number, and not empty")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: {key!r} is not valid UTF-8; save the file as UTF-8") from None
    return value.strip()
