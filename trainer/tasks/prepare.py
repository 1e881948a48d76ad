"""From the config's task source to token ids, a held-out set, and the rule for stopping."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from node.errors import UserError
from node.protocol.pool import MAX_FILES_SIZE
from node.protocol.run import Sampling
from node.protocol.tasks import MAX_PROMPT_TOKENS, Task, largest_group
from trainer.config import Config
from trainer.tasks import built_in
from trainer.tasks.files import read_problems
from trainer.tasks.problem import Problem, ProblemSet


@dataclass(frozen=True)
class Tasks:
    training: list[Task]
    held_out: list[Task]
    reward: str
    sampling: Sampling
    too_long: int


def load_problems(config: Config) -> ProblemSet:
    match config.tasks.source:
        case "lookup":
            return built_in.lookup(config.seed)
        case "tiny":
            return built_in.tiny()
        case "tiny-long":
            return built_in.tiny_long()
        case path:
            return read_problems(Path(path))


def prepare_tasks(
    config: Config, problems: ProblemSet, tokenizer: Any, ends: set[int], context: int
) -> Tasks:
    """`ends` are the model's end-of-sequence tokens, and `context` its longest sequence."""
    digits: set[int] = set()
    if problems.digits_only:
        digits = {n for text, n in tokenizer.get_vocab().items() if re.fullmatch("[0-9]+", text)}
    sampling = Sampling(
        config.sampling.group_size,
        config.sampling.max_tokens or min(problems.max_tokens, context // 2),
        config.sampling.temperature,
        frozenset(() if problems.ignore_eos else ends),
        # A vocabulary with thousands of numbers is simply left to run to `max_tokens`.
        frozenset(digits if len(digits) <= 1024 else ()),
        config.verification.eos_floor,
    )
    room = min(context - sampling.max_tokens, MAX_PROMPT_TOKENS)
    tasks = [task for task in _tokenise(problems.problems, tokenizer) if len(task.prompt) <= room]
    if not tasks:
        raise UserError(
            f"no prompt fits beside sampling.max_tokens = {sampling.max_tokens} "
            f"in the model's context of {context} tokens"
        )
    if largest_group(sampling, max(len(task.prompt) for task in tasks)) > MAX_FILES_SIZE:
        raise UserError(
            f"a group could exceed the {MAX_FILES_SIZE} bytes of a submission; "
            "lower sampling.group_size or sampling.max_tokens"
        )
    # By prompt, so that a task that the file repeats cannot be on both sides.
    distinct = {task.prompt: task for task in tasks}
    count = min(config.tasks.held_out, len(distinct) // 5)
    held_out = random.Random(config.seed).sample(list(distinct.values()), count)
    hidden = {task.prompt for task in held_out}
    training = [task for task in tasks if task.prompt not in hidden]
    too_long = len(problems.problems) - len(tasks)
    return Tasks(training, held_out, problems.reward, sampling, too_long)


def _tokenise(problems: list[Problem], tokenizer: Any) -> Iterator[Task]:
    for start in range(0, len(problems), 1024):
        some = problems[start : start + 1024]
        texts = [_render(problem, tokenizer) for problem in some]
        templated = bool(tokenizer.chat_template)
        prompts = tokenizer(texts, add_special_tokens=not templated)["input_ids"]
        yield from (Task(tuple(p), each.answer) for p, each in zip(prompts, some, strict=True))


def _render(problem: Problem, tokenizer: Any) -> str:
    if not problem.chat:
        return problem.question
    if not tokenizer.chat_template:
        return f"{problem.question}\n{problem.opening}"
    if problem.opening and "<|im_start|>" in tokenizer.chat_template:
        # The template's default system turn would double the length of these short prompts.
        user = f"<|im_start|>user\n{problem.question}<|im_end|>\n"
        return f"{user}<|im_start|>assistant\n{problem.opening}"
    turns = [{"role": "user", "content": problem.question}]
    text: str = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return text + problem.opening
