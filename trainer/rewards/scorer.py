"""From a task's completions to their rewards, by the weighted functions that a config names."""

import json
import math
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from node.errors import UserError
from node.protocol.chat import THINK, Thinking
from node.protocol.fields import digest_of
from node.protocol.run import GRADER_VERSION
from node.rewards.calling import Functions, PlayedEpisode, RewardCall, RewardResult, TrainerState
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders, as_graded
from node.rewards.scores import RewardFailed, for_training
from node.runtime.child import Child, ChildFailed, ChildTimedOut
from trainer.config import GradingConfig, SourceConfig
from trainer.tasks.environments import env_spec_of
from trainer.tasks.rewards import GradingSpec, rewards_of


class TimedOut(RewardFailed):
    """The functions took longer over one group than the config allows."""


@dataclass(frozen=True)
class Scores:
    """Of a task's completions. `reply` has each part, and all that the functions logged."""

    reply: RewardResult
    weights: dict[str, float]
    #: Which of them ran out of time in a built-in grader. That part is then 0.
    timed_out: list[bool]

    @cached_property
    def totals(self) -> list[float | None]:
        """None for a completion that no function scored."""
        parts = self.reply.rewards.items()
        terms = (
            [self.weights[name] * score for name, part in parts if (score := part[n]) is not None]
            for n in range(len(self.timed_out))
        )
        return [math.fsum(each) if each else None for each in terms]

    @property
    def for_training(self) -> tuple[float, ...]:
        return for_training(self.totals)


class Scorer:
    """Any number of threads may call `score`. Each call of users' code has a process to itself."""

    def __init__(
        self, sources: Sequence[SourceConfig], capabilities: Capabilities, rules: GradingConfig
    ) -> None:
        self._rewards = [rewards_of(source, capabilities) for source in sources]
        self._plugins = tuple({plugin: None for each in self._rewards for plugin in each.plugins})
        self._sources = sources
        self._capabilities = capabilities
        self._rules = rules
        self._graders = Graders(capabilities, parallel=rules.parallel)
        self._children: list[Child[Functions]] = []
        self._idle = queue.LifoQueue[Child[Functions]]()
        self._asking = threading.Lock()
        # Filled in from the first process. Each that starts or restarts later is held to it.
        self._files: dict[str, str] = {}
        self._has_loaded = False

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
        key: GradingSpec,
        texts: Sequence[str],
        tokens: Sequence[Sequence[int]],
        state: TrainerState,
        opening: str = "",
        episodes: Sequence[PlayedEpisode] = (),
        marks: Thinking = THINK,
    ) -> Scores:
        """Raises `RewardFailed`, which names the row. `tokens` may be empty."""
        rewards, reply, timed_out = self._rewards[key.source], RewardResult(), [False] * len(texts)
        if names := [each.name for each in rewards.plugins if key.columns]:
            with self._functions(f"on {key.place or f'the row {key.columns:.300}'}") as functions:
                reply = functions.call(
                    RewardCall(key.columns, texts, tokens, state, episodes), names
                )
        if key.grader and (rewards.built_in or not names):
            if key.grader == "code" and not self._capabilities.code:
                raise UserError("the tasks include code; pass --allow-code")
            whole = as_graded(key.grader, texts, opening, marks)
            found = self._graders.grade(key.grader, whole, key.answer)
            reply.rewards[key.grader] = [each or 0.0 for each in found]
            timed_out = [each is None for each in found]
        if episodes and (not reply.rewards or self._environment_scores(key.source)):
            reply.rewards["environment"] = [each.outcome.reward for each in episodes]
        return Scores(
            reply, {name: rewards.weights.get(name, 1.0) for name in reply.rewards}, timed_out
        )

    def _environment_scores(self, source: int) -> bool:
        """The 0 of one that has no reward would be a score for what no function has scored."""
        with self._asking:
            setting = env_spec_of(self._sources[source], self._capabilities)
        return setting is None or setting.traits.has_reward

    @contextmanager
    def _functions(self, where: str) -> Iterator[Functions]:
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = Child(Functions, self._plugins, self._files, timeout=self._rules.timeout)
            self._children.append(child)
        try:
            with self._asking:
                if not self._has_loaded:
                    self._files |= child.remote.files()
                    self._has_loaded = True
            yield child.remote
        except ChildFailed as error:
            names = ", ".join(each.name for each in self._plugins)
            if isinstance(error, ChildTimedOut):
                limit = f"grading.timeout = {self._rules.timeout:g} s"
                raise TimedOut(f"the reward {names} ran past {limit}, {where}") from error
            raise RewardFailed(f"the reward {names} failed {where}: {error}") from error
        except RewardFailed as error:
            raise RewardFailed(f"the reward {error}, {where}") from error
        finally:
            self._idle.put(child)
