"""From problems to token ids, and the rule for ending a completion."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, Protocol

from jinja2 import TemplateError
from msgspec import UNSET, UnsetType
from msgspec.structs import replace as replace_field

from node.errors import UserError
from node.protocol.fields import MiB
from node.protocol.run import Sampling, Target
from node.protocol.tasks import Task
from node.runtime.terminal.logs import warn_once
from trainer.config import Config
from trainer.tasks.framing import Framing, framing_of
from trainer.tasks.problem import Problem, ProblemSet, Turn, Turns

# Stands for the question while a chat template is rendered, so that this is done once for many.
_QUESTION = "\ue000"
_BATCH, _BATCH_SIZE = 256, 64 * MiB
_TURNS = 8


class TextModel(Protocol):
    """What tasks need to know of the starting model. `context` is in tokens."""

    context: int

    @property
    def tokenizer(self) -> Any: ...

    @property
    def end_tokens(self) -> set[int]: ...

    @property
    def visible_tokens(self) -> set[int]: ...


def sampling_for(config: Config, sets: Sequence[ProblemSet], model: TextModel) -> Sampling:
    digits: set[int] = set()
    if all(each.digits_only for each in sets):
        vocabulary = model.tokenizer.get_vocab()
        digits = {number for text, number in vocabulary.items() if re.fullmatch("[0-9]+", text)}
    usual = min(max(each.max_tokens for each in sets), model.context // 2)
    most, plays = config.sampling.max_tokens or usual, any(each.has_episodes for each in sets)
    return Sampling(
        config.sampling.group_size,
        most,
        config.sampling.temperature,
        frozenset(() if all(each.ignore_eos for each in sets) else model.end_tokens),
        # A vocabulary with thousands of numbers is simply left to run to `max_tokens`.
        frozenset(digits if len(digits) <= 1024 else ()),
        config.verification.eos_floor,
        frozenset(model.visible_tokens) or UNSET,
        (config.sampling.max_turns or _TURNS) if plays else UNSET,
        min(most, config.sampling.max_turn_tokens or most) if plays else UNSET,
    )


def targets_for(config: Config, sampling: Sampling, tokenizer: Any) -> tuple[Target, ...]:
    if max(config.length.targets, default=0) > sampling.max_tokens:
        raise UserError(f"length.targets must be within sampling.max_tokens, {sampling.max_tokens}")
    targets = []
    for tokens in config.length.targets:
        text = config.length.sentence.replace("{target}", str(tokens))
        if len(sentence := tokenizer(text, add_special_tokens=False)["input_ids"]) > 64:
            raise UserError("length.sentence is longer than 64 tokens")
        targets.append(Target(tokens, tuple(sentence)))
    return tuple(targets)


def tokenise(
    problems: Iterable[Problem], tokenizer: Any, spliced: bool = False
) -> Iterator[tuple[Problem, Task]]:
    """With `spliced`, no token spans the question's end, where a length sentence will go.

    Nor does one in an episode, whose environment may add to the question.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()

    def encode(texts: list[str], specials: bool) -> list[list[int]]:
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=specials)]

    def has_specials(problem: Problem) -> bool:
        """A template writes them itself."""
        return not tokenizer.chat_template or not (problem.chat or problem.is_terse)

    frame = lru_cache(_BATCH)(partial(_frame, tokenizer))
    framing = lru_cache(_BATCH)(partial(framing_of, tokenizer))
    staged = (_staged(each, framing) if each.episode else each for each in problems)
    for specials, alike in groupby(staged, has_specials):
        for some in _batches(alike):
            framed = [(p, *frame(p.chat, p.history, p.asker, p.options, p.is_terse)) for p in some]
            heads = [start + each.question for each, start, _ in framed]
            tails = [end + each.opening for each, _, end in framed]
            for number, each in enumerate(some):
                if not (spliced or each.episode):
                    heads[number], tails[number] = heads[number] + tails[number], ""
            encoded = zip(framed, encode(heads, specials), encode(tails, False), strict=True)
            for (problem, _, end), head, tail in encoded:
                splice, episode = len(head) * bool(spliced or problem.episode), problem.episode
                if not head and not tail:
                    raise UserError(f"{problem.place}: the prompt has no tokens; give it some text")
                opening = _opening(problem, end)
                yield (
                    problem,
                    Task((*head, *tail), problem.answer, splice, opening, episode or UNSET),
                )


def _staged(problem: Problem, framing: Callable[..., Framing]) -> Problem:
    """With its tools in the prompt, and the frames of its turns."""
    assert problem.episode
    found = framing(problem.chat, problem.options, problem.tools, problem.opening)
    episode = replace_field(
        problem.episode,
        grader=problem.grader,
        said=found.said,
        results=found.results,
        calls=found.calls,
        opening="<think>" * found.thinks + problem.opening,
    )
    options = json.loads(problem.options)
    if found.calls and not found.instructions:
        options["tools"] = json.loads(problem.tools)
    question = found.instructions + problem.question
    return replace(problem, episode=episode, options=json.dumps(options), question=question)


def _batches(problems: Iterator[Problem]) -> Iterator[list[Problem]]:
    """A code task's tests may take megabytes."""
    batch, size = [], 0
    for problem in problems:
        batch.append(problem)
        size += len(problem.answer) + len(problem.columns)
        if len(batch) == _BATCH or size > _BATCH_SIZE:
            yield batch
            batch, size = [], 0
    yield batch


def _opening(problem: Problem, before: str) -> str | UnsetType:
    if not problem.opening or problem.is_terse:
        return UNSET
    return "<think>" * before.rstrip().endswith("<think>") + problem.opening


def _frame(
    tokenizer: Any, chat: bool, history: Turns, asker: Turn, options_json: str, is_terse: bool
) -> tuple[str, str]:
    """The text before a question, and between it and the reply."""
    template, options = tokenizer.chat_template if chat else None, json.loads(options_json)
    for name in options:
        if not re.search(rf"\b{re.escape(name)}\b", str(template or "")):
            warn_once(f"the prompts are made without {name!r}, as no chat template reads it")
    if not template:
        return "".join(f"{turn.content}\n" for turn in history), "\n" * chat
    if is_terse and not history and not options and "<|im_start|>" in template:
        # The template's default system turn would double the length of these short prompts.
        return "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
    turns = [turn.as_message() for turn in (*history, asker._replace(content=_QUESTION))]
    try:
        text = tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, **options
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise UserError(f"the model's chat template refuses a task: {error}") from error
    start, _, end = text.rpartition(_QUESTION)
    return start, end
