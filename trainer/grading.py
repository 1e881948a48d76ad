"""Runs `Rewards` beside the trainer's event loop, in a run that its owner grades."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from node.compute.grading import decode_with_messages, grading_tokenizer
from node.environments.chat_codec import ChatCodec
from node.errors import UserError
from node.proof.rollouts import Group
from node.protocol.assignments import Assignments, FetchManifest, TaskPages
from node.protocol.envelope import Signed
from node.protocol.run import OWNER, Run, Source, recipe_of
from node.protocol.tasks import Task
from node.rewards.calling import TrainerState
from node.rewards.capabilities import Capabilities
from node.rewards.inputs import DecodedGroup, GradingSpec
from node.rewards.rewards import Rewards, Scores
from node.rewards.scores import RewardFailed
from node.runtime.logs import warn_once
from trainer.config import Config
from trainer.pool.groups import FAILED_GRADING, Grading
from trainer.tasks.prepared import reader_of
from trainer.tasks.rewards import owners_rewards

# After this many failures in a row each try waits twice as long as the last, up to a limit. The
# groups that then pile up hold the workers back, so that an outage of a judge wastes little work.
_PATIENCE = 8
_LONGEST_PAUSE = 60.0

# Each becomes a metric of every step, and a gauge.
_MAX_LOGGED_NAMES = 256
_MAX_NAME_LENGTH = 100

log = logging.getLogger(__name__)


class OwnerGrader:
    """Grades groups in threads, and slows down while grading fails.

    `assignments` makes what gives the tasks with their answers.
    """

    def __init__(
        self,
        config: Config,
        rewards: Rewards,
        threads: ThreadPoolExecutor,
        run: Signed[Run],
        description: Path,
        assignments: Callable[[FetchManifest], Assignments],
    ) -> None:
        self.assignments = assignments
        self.parallel = config.grading.parallel
        self.functions = rewards.versions()
        self._steps = config.steps
        self._rewards = rewards
        self._threads = threads
        sampling = recipe_of(run).sampling
        self._chat_codec = ChatCodec(grading_tokenizer(description, sampling), sampling)
        self._turns = asyncio.Semaphore(self.parallel)
        self._failures = 0
        self._last_failure = ""
        self._logged_names: set[str] = set()

    @property
    def trouble(self) -> str | None:
        return self._last_failure if self._failures >= _PATIENCE else None

    async def grade(self, task: Task, group: Group, step: int) -> Grading:
        """Grade a worker's group, for the pool."""
        scores = await self.score(task, group, step)
        if scores is None:
            return FAILED_GRADING
        metrics = [("reward_failures", 0.0), *self.metrics_of(scores)]
        return Grading(scores.for_training, scores.result.parts, metrics)

    def metrics_of(self, scores: Scores) -> list[tuple[str, float]]:
        return metrics_of(scores, self._logged_names)

    async def score(self, task: Task, group: Group, step: int) -> Scores | None:
        """The group's scores. If grading fails, that is logged and the result is None."""
        async with self._turns:
            if self.trouble:
                await asyncio.sleep(min(_LONGEST_PAUSE, 2.0 ** min(8, self._failures - _PATIENCE)))
            try:
                loop = asyncio.get_running_loop()
                scores = await loop.run_in_executor(self._threads, self._score, task, group, step)
            except UserError as error:  # A file that is loaded anew may since have been broken.
                self._failures += 1
                self._last_failure = str(error)
                log.warning("%s; that group is left out", error)
                return None
        self._failures = 0
        return scores

    def _score(self, task: Task, group: Group, step: int) -> Scores:
        decoded = decode_with_messages(self._chat_codec, task, group)
        state = TrainerState(step, self._steps, step / self._steps)
        return self._rewards.score(GradingSpec.of_task(task, OWNER), decoded, state)


@asynccontextmanager
async def open_grader(
    config: Config,
    capabilities: Capabilities,
    run: Signed[Run],
    description: Path,
    folder: Path,
    answers: tuple[Source, ...],
) -> AsyncIterator[OwnerGrader]:
    """The run's grader. `folder` has the pages of `answers`.

    Raises `UserError` if a reward function cannot work at all.
    """
    read = reader_of(folder)
    assignments = partial(Assignments, run.digest, replace(recipe_of(run), sources=answers), read)
    sources = config.tasks.sources
    rewards = await asyncio.to_thread(owners_rewards, sources, capabilities, config.grading)
    with ThreadPoolExecutor(config.grading.parallel) as threads, closing(rewards):
        for source in answers:
            if not source.has_environment:  # A function may read anything of an episode.
                spec = GradingSpec.of_task(await TaskPages(read).task(source, 0), OWNER)
                await asyncio.to_thread(_try_once, rewards, spec, config.steps)
        yield await asyncio.to_thread(
            OwnerGrader, config, rewards, threads, run, description, assignments
        )


def _try_once(rewards: Rewards, spec: GradingSpec, steps: int) -> None:
    """A misspelt column should show before any volunteer has worked."""
    if spec.columns:
        try:
            rewards.score(spec, DecodedGroup(["1", "2"], [[0], [0]]), TrainerState(0, steps))
        except RewardFailed as error:
            raise UserError(f"{error}; it was tried on the completions '1' and '2'") from error


def metrics_of(scores: Scores, logged: set[str]) -> list[tuple[str, float]]:
    """Each part of each reward, and what functions have logged. `logged` gets those names."""
    parts = scores.result.parts.items()
    metrics = [(f"rewards/{name}", r) for name, part in parts for r in part if r is not None]
    metrics += [("unscored", float(each is None)) for each in scores.totals]
    for name, value in scores.result.metrics:
        if name not in logged and len(logged) == _MAX_LOGGED_NAMES:
            warn_once(
                f"log_metric has had {_MAX_LOGGED_NAMES} names, and further ones are left out"
            )
        elif math.isfinite(value):
            logged.add(name)
            metrics.append((f"logged/{name[:_MAX_NAME_LENGTH]}", value))
    return metrics
