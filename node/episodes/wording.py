"""Between an episode's tokens and its texts, in the same way on every node."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from node.episodes.calls import calls_in
from node.episodes.game import Answer
from node.proof.rollouts import Completion
from node.protocol.episodes import Episode, Frame
from node.protocol.run import Sampling
from node.protocol.tasks import Task
from node.rewards.calling import Played

Tokens = tuple[int, ...]
Message = dict[str, Any]


class Wording:
    """`tokenizer` is the one that graders decode with."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling) -> None:
        self.sampling = sampling
        self._tokenizer = tokenizer

    def reply(self, episode: Episode, tokens: Tokens) -> str:
        """Without its stop token. Some formats of tool calls are made of special tokens."""
        said = tokens[: len(tokens) - self.sampling.stops_at(tokens[-1])]
        text: str = self._tokenizer.decode(list(said), skip_special_tokens=not episode.calls)
        return episode.opening + text

    def observation(self, episode: Episode, reply: Tokens, answer: Answer) -> Tokens:
        frame = episode.results if answer.are_results else episode.said
        tokens = [*self._before(frame, reply)]
        for number, text in enumerate(answer.texts):
            escaped = json.dumps(text, ensure_ascii=False)[1:-1] if frame.escapes else text
            tokens += (*frame.between * bool(number), *self.plain(escaped))
        return (*tokens, *frame.after)

    def plain(self, text: str) -> Tokens:
        """Never with a special token, whatever the text spells out."""
        tokenizer, specials = self._plain
        found = tokenizer.encode(text, add_special_tokens=False).ids
        return tuple(token for token in found if token not in specials)

    def played(self, task: Task, completions: Sequence[Completion]) -> list[Played]:
        """Empty unless they are episodes."""
        return [
            Played(self._conversation(task.episode, each), each.outcome)
            for each in completions
            if task.episode and each.outcome
        ]

    def _conversation(self, episode: Episode, completion: Completion) -> list[Message]:
        """All that follows the prompt, in messages as TRL gives them to a reward function."""
        messages: list[Message] = []
        for reply, observed in completion.turns():
            messages.append({"role": "assistant", "content": (text := self.reply(episode, reply))})
            if calls := calls_in(text, episode.calls):
                named = ({"name": each.name, "arguments": each.arguments} for each in calls)
                messages[-1]["tool_calls"] = [{"type": "function", "function": f} for f in named]
            if observed is not None and calls:
                results = self._unframed(episode.results, reply, observed, len(calls))
                pairs = zip(calls, results, strict=False)
                messages += ({"role": "tool", "name": c.name, "content": r} for c, r in pairs)
            elif observed is not None:
                (said,) = self._unframed(episode.said, reply, observed, 1)
                messages.append({"role": "user", "content": said})
        return messages

    def _before(self, frame: Frame, reply: Tokens) -> Tokens:
        """The model may have closed its turn itself."""
        is_closed = self.sampling.stops_at(reply[-1]) and frame.before[:1] == reply[-1:]
        return frame.before[is_closed:]

    def _unframed(self, frame: Frame, reply: Tokens, observed: Tokens, count: int) -> list[str]:
        inner = observed[len(self._before(frame, reply)) : len(observed) - len(frame.after)]
        text, between = self.spelled(inner), self.spelled(frame.between)
        return text.split(between, count - 1) if between else [text]

    def spelled(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    @cached_property
    def _plain(self) -> tuple[Tokenizer, set[int]]:
        """Marks such as `<tool_call>` are added tokens that are not special, so all of those go."""
        written = json.loads(self._tokenizer.to_str())
        added = written["added_tokens"]
        written |= {"added_tokens": [], "truncation": None, "padding": None}
        specials = {each["id"] for each in added if each["special"]}
        marks = specials | {*(self.sampling.visible or ())}
        return Tokenizer.from_str(json.dumps(written)), marks
