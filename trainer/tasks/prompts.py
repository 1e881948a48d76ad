"""From problems to token ids. Each kind of conversation is probed before its first one is made."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from dataclasses import replace as with_fields
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from node.environments.arguments import tool_of
from node.environments.chat_codec import ChatCodec, Tokens, continuation
from node.errors import Refused, UserError
from node.protocol.chat import Frame
from node.protocol.episodes import MAX_TURNS, Episode
from node.protocol.fields import MiB, decode, encode
from node.protocol.run import Sampling
from node.protocol.tasks import Task
from node.runtime.logs import warn_once
from trainer.tasks.chat import probe
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.chat.framing import Framing, framing_of
from trainer.tasks.chat.template import (
    QUESTION,
    SYSTEM,
    ChatTemplate,
    TemplateRefuses,
    with_handling,
)
from trainer.tasks.chat.templated import as_templated
from trainer.tasks.problem import Problem

_BATCH = 256
_BATCH_SIZE = 64 * MiB
# The template's default system turn would double the length of a built-in task's short prompt.
_TERSE = ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")


@dataclass(frozen=True)
class _Prompt:
    """A problem's text. Nothing can go in between `head` and `tail` unless it has been split."""

    problem: Problem
    head: str
    tail: str = ""
    #: Whether the tokenizer adds its own tokens, such as a BOS. A template writes them itself.
    adds_specials: bool = False
    episode: Episode | None = None


def tokenise(
    problems: Iterable[Problem], chat: ChatFormat, spliced: bool = False, turns: int = MAX_TURNS
) -> Iterator[tuple[Problem, Task]]:
    """Each problem with its task.

    With `spliced`, no token spans the question's end, where a length sentence will go. `turns` are
    the most that an episode may have.
    """
    prompter = _Prompter(chat, spliced, turns)
    prompts = map(prompter.prompt, problems)
    for adds_specials, alike in groupby(prompts, lambda each: each.adds_specials):
        for some in _batches(alike):
            heads = [each.head if spliced else each.head + each.tail for each in some]
            backend = chat.tokenizer.backend_tokenizer
            encoded = backend.encode_batch_fast(heads, add_special_tokens=adds_specials)
            for prompt, head in zip(some, encoded, strict=True):
                yield prompt.problem, prompter.task(prompt, tuple(head.ids))


def _batches(prompts: Iterator[_Prompt]) -> Iterator[list[_Prompt]]:
    """A code task's tests may take megabytes."""
    batch = []
    size = 0
    for prompt in prompts:
        batch.append(prompt)
        size += len(prompt.problem.answer) + len(prompt.problem.columns)
        if len(batch) == _BATCH or size > _BATCH_SIZE:
            yield batch
            batch = []
            size = 0
    yield batch


class _Conversation(NamedTuple):
    """All that decides how an episode's turns are framed. `options` and `tools` are JSON."""

    chat: bool
    options: str
    tools: str
    has_system: bool
    is_spoken_to: bool


class _Prompter:
    """Puts problems through the chat template, and remembers what it has probed of that."""

    def __init__(self, chat: ChatFormat, spliced: bool, turns: int) -> None:
        self._chat = chat
        self._spliced = spliced
        self._turns = turns
        self._backend = chat.tokenizer.backend_tokenizer
        self._chat_codec = ChatCodec(self._backend, chat.applied_to(Sampling(1, 1, 1.0)))
        self._template = lru_cache(_BATCH)(self._new_template)
        self._framing = lru_cache(_BATCH)(self._new_framing)
        self._probed_roles: set[tuple[str, ...]] = set()
        self._probed_prompts: set[_Conversation] = set()

    def prompt(self, problem: Problem) -> _Prompt:
        try:
            if problem.episode:
                return self._of_episode(problem, problem.episode)
            template = self._template(problem.chat, problem.options)
            return self._worded(problem, template, is_split=self._spliced)
        except TemplateRefuses as error:
            raise UserError(f"{problem.place or 'a task'}: {error}") from error

    def task(self, prompt: _Prompt, head: Tokens) -> Task:
        """A prompt's task. `head` has the tokens of its tail too, unless the run is spliced."""
        problem = prompt.problem
        tail = continuation(self._backend, prompt.tail) if self._spliced else ()
        if not head and not tail:
            raise UserError(f"{problem.place}: the prompt has no tokens; give it some text")
        opening = UNSET if problem.is_terse else self._opening(prompt) or UNSET
        splice = len(head) if self._spliced or prompt.episode else 0
        return Task((*head, *tail), problem.answer, splice, opening, prompt.episode or UNSET)

    def _opening(self, prompt: _Prompt) -> str:
        """The text that a reply is begun with, in the thinking if the template has opened that."""
        opening = prompt.problem.opening
        if not opening:
            return ""
        opener = self._chat.thinking.opener
        before = (prompt.head + prompt.tail).removesuffix(opening)
        return opener + opening if before.rstrip().endswith(opener) else opening

    def _worded(self, problem: Problem, template: ChatTemplate | None, is_split: bool) -> _Prompt:
        tokenizer = self._chat.tokenizer
        question = problem.question
        if template is None:
            head = "".join(f"{turn.content}\n" for turn in problem.history) + question
            has_bos = bool(tokenizer.bos_token) and head.startswith(tokenizer.bos_token)
            adds = not (has_bos or (problem.is_terse and tokenizer.chat_template))
            return _Prompt(problem, head, ("\n" if problem.chat else "") + problem.opening, adds)
        if templated := as_templated(problem, template):
            head, tail = templated
            return _Prompt(problem, head, tail + problem.opening)
        self._probe_roles(problem, template)
        if problem.is_terse and not (problem.history or template.options):
            start, end = _TERSE
            if start + question + end in self._render(problem, template, question):
                return _Prompt(problem, start + question, end + problem.opening)
        if not is_split:
            return _Prompt(problem, self._render(problem, template, question), problem.opening)
        head, _, tail = self._render(problem, template, question + QUESTION).rpartition(QUESTION)
        return _Prompt(problem, head, tail + problem.opening)

    def _of_episode(self, problem: Problem, episode: Episode) -> _Prompt:
        has_system = any(turn.role == "system" for turn in problem.history)
        conversation = _Conversation(
            problem.chat, problem.options, problem.tools, has_system, problem.is_spoken_to
        )
        framing = self._framing(conversation)
        asked = with_fields(problem, question=framing.instructions + problem.question)
        split = self._worded(asked, framing.template, is_split=True)
        prompt = split if self._spliced else self._worded(asked, framing.template, is_split=False)

        def whole(added: str) -> str:
            longer = with_fields(asked, question=asked.question + added)
            worded = self._worded(longer, framing.template, is_split=False)
            return worded.head + worded.tail

        first_turn = Frame(split.head, after="" if self._spliced else split.tail)
        if framing.template and not as_templated(asked, framing.template):
            first_turn = with_handling(first_turn, whole)
            if not self._spliced:
                self._probe_prompt(conversation, replace(episode, first_turn=first_turn), whole)
        episode = replace(
            _framed(episode, framing, problem.opening),
            grader=problem.grader,
            first_tokens=self._first_tokens() if prompt.adds_specials else (),
            first_turn=first_turn,
            tools=tuple(map(tool_of, json.loads(problem.tools))),
            opening=self._opening(prompt),
        )
        return with_fields(prompt, problem=problem, episode=episode)

    def _first_tokens(self) -> Tokens:
        """Those that the tokenizer puts before any text."""
        found = self._backend.encode("0 a")
        return tuple(found.ids[: found.special_tokens_mask.index(0)])

    def _render(self, problem: Problem, template: ChatTemplate, question: str) -> str:
        turns = (*problem.history, problem.asker._replace(content=question))
        return template.render([turn.as_message() for turn in turns])

    def _new_template(self, chat: bool, options_json: str) -> ChatTemplate | None:
        template = with_fields(self._chat.template, options=json.loads(options_json))
        source = template.source if chat else ""
        for name in template.options:
            if not re.search(rf"\b{re.escape(name)}\b", source):
                warn_once(f"the prompts are made without {name!r}, as no chat template reads it")
        return template if source else None

    def _new_framing(self, conversation: _Conversation) -> Framing:
        template = self._template(conversation.chat, conversation.options)
        if template and conversation.has_system:
            template = with_fields(template, history=[{"role": "system", "content": SYSTEM}])
        goes_on = self._turns > 1
        framing = framing_of(
            template,
            json.loads(conversation.tools),
            self._chat.thinking,
            self._chat.stop_texts,
            conversation.is_spoken_to and goes_on,
        )
        try:
            episode = decode(encode(_framed(Episode(""), framing, "")), Episode)
        except Refused as error:
            raise UserError(f"the chat template's marks are too long for a run: {error}") from error
        if framing.template and goes_on:
            template = framing.template
            if framing.own_calls:
                probe.probe_tool_turns(
                    template, self._chat_codec, episode, framing.ends, framing.own_calls
                )
            if conversation.is_spoken_to or (framing.call_format and not framing.own_calls):
                probe.probe_user_turns(template, self._chat_codec, episode)
        return framing

    def _probe_roles(self, problem: Problem, template: ChatTemplate) -> None:
        turns = (*problem.history, problem.asker)
        roles = tuple(turn.role for turn in turns)
        if roles not in self._probed_roles:
            probe.probe_roles(template, [turn.as_message() for turn in turns])
            self._probed_roles.add(roles)

    def _probe_prompt(
        self, conversation: _Conversation, episode: Episode, whole: Callable[[str], str]
    ) -> None:
        if conversation not in self._probed_prompts:
            expected = self._backend.encode(whole(probe.ADDED), add_special_tokens=False).ids
            task = Task((0,), "", splice=1, episode=episode)
            probe.probe_prompt(self._chat_codec, task, tuple(expected))
            self._probed_prompts.add(conversation)


def _framed(episode: Episode, framing: Framing, opening: str) -> Episode:
    """Each of the model's turns begins with the `opening`."""
    user_turn, tool_turn = (
        replace(frame, after=frame.after + opening)
        for frame in (framing.user_turn, framing.tool_turn)
    )
    return replace(
        episode, user_turn=user_turn, tool_turn=tool_turn, call_format=framing.call_format
    )
