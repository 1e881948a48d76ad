"""From a group's tokens to its rewards, in the same way for a worker and for a validator."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from node.errors import UserError
from node.proof.rollouts import Completion
from node.protocol.chat import Thinking
from node.protocol.run import MAX_REWARD, OWNER, Sampling
from node.protocol.tasks import Assignment, Task
from node.rewards.grading import Graders, as_graded
from node.rewards.scores import for_training
from node.rewards.thinking import opened_thinking
from node.runtime.watchdog import patiently, report_progress


def grading_tokenizer(folder: Path, sampling: Sampling) -> Tokenizer:
    """A policy's tokenizer.json. Its `decode` drops special tokens, but for the visible ones."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise UserError(f"{folder} lacks tokenizer.json")
    if not sampling.visible:
        return Tokenizer.from_file(str(path))
    written = json.loads(path.read_bytes())
    for token in written["added_tokens"]:
        token["special"] &= token["id"] not in sampling.visible
    return Tokenizer.from_str(json.dumps(written))


def texts_of(
    tokenizer: Tokenizer, marks: Thinking, task: Task, completions: Sequence[Completion]
) -> list[str]:
    """Of an episode, only the last reply is graded.

    Where the template has opened the thinking, the text does. If that never ends, it has no answer.
    """
    texts = []
    for each in completions:
        context = each.observations[-1].tokens if each.observations else task.prompt
        opener = opened_thinking(tokenizer, context, marks)
        texts.append(opener + tokenizer.decode(list(each.last_reply)))
    return texts


def grade_completions(
    graders: Graders,
    tokenizer: Tokenizer,
    marks: Thinking,
    assignment: Assignment,
    completions: Sequence[Completion],
) -> list[float | None]:
    """As `Graders.grade` gives them, with the reward of an environment added."""
    task = assignment.task
    grader = task.episode.grader if task.episode else assignment.grader
    if grader == OWNER:
        return [0.0] * len(completions)
    own = [each.outcome.reward if each.outcome else 0.0 for each in completions]
    if not grader:
        return [*for_training(own)]
    texts = as_graded(
        grader, texts_of(tokenizer, marks, task, completions), task.opening or "", marks
    )
    tokens = [completion.tokens for completion in completions]
    report_progress()
    with patiently():  # A program in the sandbox may sleep for as long as its own limit allows.
        found = graders.grade(grader, texts, task.answer, tokens, assignment.step)
    if not task.episode:
        return found
    return [min(MAX_REWARD, (a or 0.0) + (b or 0.0)) for a, b in zip(own, found, strict=True)]
