"""Between an episode's tokens and its texts, in the same way on every node.

What the environment says is tokenised in one piece with its frame, as a chat template's whole text
would be. Tokenised apart, the two would differ from that at each seam.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from tokenizers import Tokenizer

from node.environments.env import EnvResponse
from node.environments.replies import Message, ModelReply, read_reply
from node.prefixes import shared_length
from node.proof.rollouts import Completion
from node.proof.stop_strings import StopStrings
from node.protocol.chat import LAST_TOOL_NAME, TOOL_NAME, Frame
from node.protocol.episodes import Episode
from node.protocol.run import Sampling
from node.protocol.tasks import Task
from node.rewards.thinking import opened_thinking

Tokens = tuple[int, ...]
# No vocabulary merges this with what follows it.
_EARLIER_TEXT = "\ue000"


def continuation(tokenizer: Tokenizer, text: str) -> Tokens:
    """The tokens of a text that follows another. Some tokenizers put a space before a first one."""
    return tuple(token for token, _, _ in _placed(tokenizer, text, _EARLIER_TEXT))


def _placed(tokenizer: Tokenizer, text: str, earlier: str) -> Iterator[tuple[int, int, int]]:
    """Each token of `text` where it follows `earlier`, with its start and its end in `text`."""
    found = tokenizer.encode(earlier + text, add_special_tokens=False)
    own = tokenizer.encode(earlier, add_special_tokens=False).ids
    skipped = shared_length(own, found.ids)
    for token, (start, end) in zip(found.ids[skipped:], found.offsets[skipped:], strict=True):
        yield token, max(0, start - len(earlier)), end - len(earlier)


class ChatCodec:
    """Reads the model's turns and writes the env's, with the tokenizer that graders decode with."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling) -> None:
        self.sampling = sampling
        self.tokenizer = tokenizer
        strings = sampling.stop_strings
        self.stop_strings = StopStrings(strings, self.spelled) if strings else None

    def is_cut_off(self, reply: Tokens) -> bool:
        """Whether this turn ended only because it had reached a limit."""
        has_stop_string = self.stop_strings and self.stop_strings.end_of(reply, seen=len(reply) - 1)
        return not (has_stop_string or self.sampling.stops_at(reply[-1]))

    def prompt(self, task: Task, added: str) -> Tokens:
        """The task's prompt, with the text that its environment has added to the question."""
        assert task.episode
        if not added:
            return task.prompt
        frame = task.episode.first_turn
        whole = self._encode([frame.before, _as_shown(added, frame), frame.after], earlier="")
        return (*task.episode.first_tokens, *whole, *task.prompt[task.splice :])

    def reply(self, episode: Episode, context: Sequence[int], tokens: Tokens) -> ModelReply:
        """Read one turn of the model's. `context` is the prompt or the observation before it.

        The reply has no stop token. Some formats of tool calls are made of other special tokens.
        """
        said = tokens[:-1] if self.sampling.stops_at(tokens[-1]) else tokens
        text = self.tokenizer.decode(list(said), skip_special_tokens=not episode.call_format)
        marks = self.sampling.thinking_marks
        begun = episode.opening or opened_thinking(self.tokenizer, context, marks)
        return read_reply(begun + text, episode, marks)

    def observation(
        self, episode: Episode, last: int, reply: ModelReply, answer: EnvResponse
    ) -> Tokens:
        """All up to the model's next turn, after a reply whose `last` token is this."""
        frame = episode.tool_turn if answer.are_results else episode.user_turn
        around = _around(episode, reply, answer.are_results, len(answer.texts))
        parts = [around[0]]
        for text, following in zip(answer.texts, around[1:], strict=False):
            parts += (_as_shown(text, frame), following)
        return self._encode(parts)[self._closed_already(around[0], last) :]

    def messages(
        self, task: Task, prompt: Tokens, completions: Sequence[Completion]
    ) -> list[list[Message]]:
        """For each episode, all that follows the prompt, as TRL gives it to a reward function."""
        if not task.episode:
            return []
        return [list(self._messages(task.episode, prompt, each)) for each in completions]

    def spelled(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=False))

    def _encode(self, parts: Sequence[str], earlier: str = _EARLIER_TEXT) -> Tokens:
        """The template's texts alternate with the environment's, in which a mark is spelled out."""
        whole = "".join(parts)
        spans = []
        place = 0
        for number, part in enumerate(parts):
            if number % 2 and part:
                spans.append((place, place + len(part)))
            place += len(part)
        tokens: list[int] = []
        for token, start, end in _placed(self.tokenizer, whole, earlier):
            if token in self._marks and _lies_within(spans, whole, start, end):
                tokens += self._spelled_out(token, whole[start:end])
            else:
                tokens.append(token)
        return tuple(tokens)

    def _spelled_out(self, mark: int, text: str) -> Tokens:
        tokens = continuation(self._without_marks, text)
        if tokens == (mark,) and text != self.tokenizer.id_to_token(mark):
            return tokens  # It is the token for characters that the vocabulary lacks.
        return tuple(each for each in tokens if each not in self._specials)

    def _closed_already(self, before: str, last: int) -> int:
        """How many of a frame's tokens close a turn, if the model has done that with its `last`.

        Any of its stop tokens stands for the template's own, which may be no stop token at all.
        """
        if not self.sampling.stops_at(last):
            return 0
        tokens = self._encode([before])
        for count, token in enumerate(tokens, 1):
            if token in self.sampling.stop:
                return count
        for count, token in enumerate(tokens, 1):
            if self.spelled([token]).strip():
                return count if token in self._marks else 0
        return 0

    def _messages(
        self, episode: Episode, context: Tokens, completion: Completion
    ) -> Iterator[Message]:
        for tokens, observed in completion.turns():
            reply = self.reply(episode, context, tokens)
            yield reply.as_message()
            if observed is None:
                return
            texts = self._unframed(episode, tokens[-1], reply, observed)
            context = observed
            for call, text in zip(reply.calls, texts, strict=False):
                yield {"role": "tool", "name": call.name, "content": text}
            if not reply.calls:
                yield {"role": "user", "content": texts[0]}

    def _unframed(
        self, episode: Episode, last: int, reply: ModelReply, observed: Tokens
    ) -> list[str]:
        def spelled(tokens: Tokens) -> str:
            return self.spelled((last, *tokens))[len(self.spelled([last])) :]

        before, *others = _around(episode, reply, bool(reply.calls), len(reply.calls) or 1)
        *betweens, after = (spelled(self._encode([each])) for each in others)
        start = spelled(self._encode([before])[self._closed_already(before, last) :])
        rest = spelled(observed).removeprefix(start).removesuffix(after)
        texts = []
        for between in filter(None, betweens):
            text, _, rest = rest.partition(between)
            texts.append(text)
        frame = episode.tool_turn if reply.calls else episode.user_turn
        return [_unescaped(each) if frame.escapes else each for each in (*texts, rest)]

    @cached_property
    def _marks(self) -> set[int]:
        """The added tokens, special or not, as `<tool_call>` is not. Runs of blanks are none."""
        added = self.tokenizer.get_added_tokens_decoder()
        return {number for number, each in added.items() if each.content.strip()}

    @cached_property
    def _specials(self) -> set[int]:
        added = self.tokenizer.get_added_tokens_decoder()
        specials = {number for number, each in added.items() if each.special}
        return specials | {*(self.sampling.visible or ())}

    @cached_property
    def _without_marks(self) -> Tokenizer:
        written = json.loads(self.tokenizer.to_str())
        written |= {"added_tokens": [], "truncation": None, "padding": None}
        return Tokenizer.from_str(json.dumps(written))


def _lies_within(spans: Sequence[tuple[int, int]], whole: str, start: int, end: int) -> bool:
    """Whether any of a mark lies within these spans. Its token may take in the blanks around it."""
    text = whole[start:end]
    start, end = end - len(text.lstrip()), start + len(text.rstrip())
    return any(start < last and first < end for first, last in spans)


def _around(episode: Episode, reply: ModelReply, are_results: bool, count: int) -> list[str]:
    """The template's texts before, between and after this many messages."""
    frame = episode.tool_turn if are_results else episode.user_turn
    texts = [frame.before, *[frame.between] * (count - 1), frame.after]
    if not are_results:
        return texts
    # A name that the model made up could spell a mark.
    known = {each.name for each in episode.tools}
    names = [each.name if each.name in known else "unknown" for each in reply.calls]
    return [
        text.replace(LAST_TOOL_NAME, last).replace(TOOL_NAME, name)
        for text, last, name in zip(texts, ["", *names], [*names, ""], strict=True)
    ]


def _as_shown(text: str, frame: Frame) -> str:
    text = text.lstrip() if frame.trims[0] else text
    text = text.rstrip() if frame.trims[1] else text
    return json.dumps(text, ensure_ascii=False)[1:-1] if frame.escapes else text


def _unescaped(text: str) -> str:
    with suppress(ValueError):  # A worker may have forged it.
        return str(json.loads(f'"{text}"'))
    return text
