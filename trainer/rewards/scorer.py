"""From a task's completions to their rewards, by the weighted functions that a config names."""

import json
import math
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from node.errors import UserError
from node.protocol.fields import digest_of
from node.protocol.pool import ENVIRONMENT
from node.protocol.run import GRADER_VERSION
from node.rewards.abilities import Abilities
from node.rewards.calling import Call, Functions, Played, Reply, RewardFailed, TrainerState
from node.rewards.grading import Graders, with_opening
from node.runtime.child import Child, ChildFailed
from trainer.config import GradingConfig, SourceConfig
from trainer.tasks.rewards import Key, rewards_of


class TimedOut(RewardFailed):
    """The functions took longer over one group than the config allows."""


@dataclass(frozen=True)
class Scores:
    """Of a task's completions. `reply` has each part, and all that the functions logged."""

    reply: Reply
    weights: dict[str, float]
    #: Which of them a built-in grader gave up on. That part is then 0.
    timed_out: list[bool]

    @cached_property
    def totals(self) -> list[float]:
        parts = self.reply.rewards
        return [
            math.fsum(self.weights[name] * (parts[name][n] or 0.0) for name in parts)
            for n in range(len(self.timed_out))
        ]

    @property
    def for_training(self) -> tuple[float, ...]:
        """A completion that no function scored gets the others' mean, and so no advantage."""
        by_sample = zip(*self.reply.rewards.values(), strict=True)
        is_scored = [any(part is not None for part in parts) for parts in by_sample]
        scored = [total for total, ok in zip(self.totals, is_scored, strict=True) if ok] or [0.0]
        # A mean of equal values can differ from them in its last bit, which would be a signal.
        mean = min(max(fmean(scored), min(scored)), max(scored))
        return tuple(t if ok else mean for t, ok in zip(self.totals, is_scored, strict=True))


class Scorer:
    """Any number of threads may call `score`. Each call of users' code has a process to itself."""

    def __init__(
        self, sources: Sequence[SourceConfig], abilities: Abilities, rules: GradingConfig
    ) -> None:
        self._rewards = [rewards_of(source, abilities) for source in sources]
        self._plugins = tuple({plugin: None for each in self._rewards for plugin in each.plugins})
        self._abilities = abilities
        self._rules = rules
        self._graders = Graders(abilities, parallel=rules.parallel)
        self._children: list[Child[Functions]] = []
        self._idle = queue.LifoQueue[Child[Functions]]()

    def close(self) -> None:
        self._graders.close()
        for child in self._children:
            child.close()

    def functions(self) -> dict[str, dict[str, object]]:
        """The version and the weight of each. A version stands for all the files that it runs."""
        files = ""
        if self._plugins:
            with self._functions("while it was loaded") as functions:
                files = json.dumps(functions.imports().modules)
        versions = {p.name: digest_of(f"{p.version}{files}".encode())[:12] for p in self._plugins}
        return {
            name if len(self._rewards) == 1 else f"{number}/{name}": {
                "version": versions.get(name, str(GRADER_VERSION)),
                "weight": weight,
            }
            for number, rewards in enumerate(self._rewards, 1)
            for name, weight in (rewards.weights or {"built-in": 1.0}).items()
        }

    def score(
        self,
        key: Key,
        texts: Sequence[str],
        tokens: Sequence[Sequence[int]],
        state: TrainerState,
        opening: str = "",
        episodes: Sequence[Played] = (),
    ) -> Scores:
        """Raises `RewardFailed`, which names the row. `tokens` may be empty."""
        rewards, reply, timed_out = self._rewards[key.source], Reply(), [False] * len(texts)
        if names := [each.name for each in rewards.plugins if key.columns]:
            with self._functions(f"on {key.place or f'the row {key.columns:.300}'}") as functions:
                reply = functions.call(
                    Call(key.columns, texts, tokens, state, episodes), names, rewards.are_parts
                )
            if not rewards.are_parts:
                reply.rewards = {n: [r or 0.0 for r in part] for n, part in reply.rewards.items()}
        if key.grader and (rewards.built_in or not names):
            if key.grader == "code" and not self._abilities.code:
                raise UserError("the tasks include code; pass --allow-code")
            whole = with_opening(key.grader, opening, texts)
            found = self._graders.grade(key.grader, whole, key.answer)
            reply.rewards[key.grader] = [each or 0.0 for each in found]
            timed_out = [each is None for each in found]
        if episodes:
            reply.rewards[ENVIRONMENT] = [each.outcome.reward for each in episodes]
        return Scores(
            reply, {name: rewards.weights.get(name, 1.0) for name in reply.rewards}, timed_out
        )

    @contextmanager
    def _functions(self, where: str) -> Iterator[Functions]:
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            self._children.append(
                child := Child(Functions, self._plugins, timeout=self._rules.timeout)
            )
        try:
            yield child.remote
        except ChildFailed as error:
            names = ", ".join(each.name for each in self._plugins)
            if "gave no answer" in str(error):
                limit = f"grading.timeout = {self._rules.timeout:g} s"
                raise TimedOut(f"the reward {names} ran past {limit}, {where}") from error
            raise RewardFailed(f"the reward {names} failed {where}: {error}") from error
        except RewardFailed as error:
            raise RewardFailed(f"the reward {error}, {where}") from error
        finally:
            self._idle.put(child)
