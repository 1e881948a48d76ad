"""From problems to token ids, and the rule for ending a completion."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

from jinja2 import TemplateError
from msgspec import UNSET

from node.errors import UserError
from node.protocol.run import Sampling, Target
from node.protocol.tasks import Task
from trainer.config import Config
from trainer.tasks.problem import Problem, ProblemSet, Turns

# Stands for the question while a chat template is rendered, so that this is done once for many.
_QUESTION = "\ue000"
_BATCH = 256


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
    return Sampling(
        config.sampling.group_size,
        config.sampling.max_tokens or usual,
        config.sampling.temperature,
        frozenset(() if all(each.ignore_eos for each in sets) else model.end_tokens),
        # A vocabulary with thousands of numbers is simply left to run to `max_tokens`.
        frozenset(digits if len(digits) <= 1024 else ()),
        config.verification.eos_floor,
        frozenset(model.visible_tokens) or UNSET,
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
    """With `spliced`, no token spans the question's end, where a length sentence will go."""
    backend, stream = tokenizer.backend_tokenizer, iter(problems)
    backend.no_truncation()
    backend.no_padding()

    def encode(texts: list[str], first: bool) -> list[list[int]]:
        specials = first and not tokenizer.chat_template
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=specials)]

    while some := list(islice(stream, _BATCH)):
        kinds = {(each.chat, each.history, each.opening) for each in some}
        frames = {kind: _frame(*kind, tokenizer) for kind in kinds}
        halves = [frames[each.chat, each.history, each.opening] for each in some]
        heads = [start + each.question for each, (start, _) in zip(some, halves, strict=True)]
        tails = [end for _, end in halves]
        if not spliced:
            heads, tails = list(map(str.__add__, heads, tails)), [""] * len(some)
        for problem, head, tail in zip(
            some, encode(heads, True), encode(tails, False), strict=True
        ):
            yield problem, Task((*head, *tail), problem.answer, len(head) * spliced)


def _frame(chat: bool, history: Turns, opening: str, tokenizer: Any) -> tuple[str, str]:
    """The text before a question, and after it."""
    if not chat:
        return "", ""
    if not tokenizer.chat_template:
        return "".join(f"{content}\n" for _, content in history), f"\n{opening}"
    if opening and not history and "<|im_start|>" in tokenizer.chat_template:
        # The template's default system turn would double the length of these short prompts.
        return "<|im_start|>user\n", f"<|im_end|>\n<|im_start|>assistant\n{opening}"
    turns = [{"role": role, "content": text} for role, text in (*history, ("user", _QUESTION))]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise UserError(f"the model's chat template refuses a task: {error}") from error
    start, _, end = text.rpartition(_QUESTION)
    return start, end + opening
