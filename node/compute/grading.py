"""From a group's tokens to its rewards, in the same way for a worker and for a validator."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from node.errors import UserError
from node.proof.rollouts import Completion
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from node.rewards.grading import Graders, with_opening
from node.runtime.watchdog import patiently, report_progress


def grading_tokenizer(folder: Path, sampling: Sampling) -> Tokenizer:
    """A policy's tokenizer.json. Its `decode` drops special tokens, but for the visible ones."""
    if not (path := folder / "tokenizer.json").is_file():
        raise UserError(f"{folder} lacks tokenizer.json")
    if not sampling.visible:
        return Tokenizer.from_file(str(path))
    written = json.loads(path.read_bytes())
    for token in written["added_tokens"]:
        token["special"] &= token["id"] not in sampling.visible
    return Tokenizer.from_str(json.dumps(written))


def texts_of(tokenizer: Tokenizer, task: Task, completions: Sequence[Completion]) -> list[str]:
    texts = [tokenizer.decode(list(completion.tokens)) for completion in completions]
    # Some templates open the thinking in the prompt. If it never ends, there is no answer.
    if tokenizer.decode(list(task.prompt[-8:])).rstrip().endswith("<think>"):
        return [f"<think>{text}" for text in texts]
    return texts


def grade_completions(
    graders: Graders,
    tokenizer: Tokenizer,
    assignment: Assignment,
    completions: Sequence[Completion],
) -> list[float | None]:
    """None stands for a time-out or a failure."""
    task, grader = assignment.task, assignment.grader
    texts = with_opening(grader, task.opening or "", texts_of(tokenizer, task, completions))
    tokens = [completion.tokens for completion in completions]
    report_progress()
    with patiently():  # A program in the sandbox may sleep for as long as its own limit allows.
        return graders.grade(grader, texts, task.answer, tokens, assignment.step)
