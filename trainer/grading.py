"""The grader of a run that its owner grades. It works beside the event loop."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from node.compute.grading import grading_tokenizer, texts_of
from node.environments.chat_codec import ChatCodec
from node.errors import UserError
from node.proof.rollouts import Group
from node.protocol.assignments import Assignments, FetchManifest, TaskPages
from node.protocol.envelope import Signed
from node.protocol.run import OWNER, Run, Source, recipe_of
from node.protocol.tasks import Task
from node.rewards.calling import TrainerState
from node.rewards.capabilities import Capabilities
from node.rewards.scores import RewardFailed
from node.runtime.logs import warn_once
from trainer.config import Config
from trainer.pool.groups import FAILED_GRADING, Grading
from trainer.rewards.scorer import Scorer, Scores
from trainer.tasks.prepared import reader_of
from trainer.tasks.rewards import GradingSpec

# After this many failures in a row each try waits twice as long as the last, up to a limit. The
# groups that then pile up hold the workers back, so that an outage of a judge wastes little work.
_PATIENCE, _LONGEST_PAUSE = 8, 60.0

# Each becomes a figure of every step, and a gauge.
_MAX_LOGGED_NAMES, _MAX_NAME_LENGTH = 256, 100

log = logging.getLogger(__name__)


class OwnerGrader:
    """`assignments` makes what gives the tasks with their answers."""

    def __init__(
        self,
        config: Config,
        scorer: Scorer,
        threads: ThreadPoolExecutor,
        run: Signed[Run],
        description: Path,
        assignments: Callable[[FetchManifest], Assignments],
    ) -> None:
        self.assignments = assignments
        self.parallel = config.grading.parallel
        self.functions = scorer.functions()
        self._steps = config.steps
        self._scorer = scorer
        self._threads = threads
        self._tokenizer = grading_tokenizer(description, recipe_of(run).sampling)
        self._chat_codec = ChatCodec(self._tokenizer, recipe_of(run).sampling)
        self._turns = asyncio.Semaphore(self.parallel)
        self._failures, self._last_failure = 0, ""
        self._logged_names: set[str] = set()

    @property
    def trouble(self) -> str | None:
        return self._last_failure if self._failures >= _PATIENCE else None

    async def grade(self, task: Task, group: Group, step: int) -> Grading:
        """Grade a worker's group, for the pool."""
        scores = await self.score(task, group, step)
        if scores is None:
            return FAILED_GRADING
        metrics = [("reward_failures", 0.0), *_metrics(scores, self._logged_names)]
        return Grading(scores.for_training, scores.reply.rewards, metrics)

    async def score(self, task: Task, group: Group, step: int) -> Scores | None:
        """None, and a line in the log, if grading fails."""
        async with self._turns:
            if self.trouble:
                await asyncio.sleep(min(_LONGEST_PAUSE, 2.0 ** min(8, self._failures - _PATIENCE)))
            try:
                loop = asyncio.get_running_loop()
                scores = await loop.run_in_executor(self._threads, self._score, task, group, step)
            except UserError as error:  # A file that is loaded anew may since have been broken.
                self._failures, self._last_failure = self._failures + 1, str(error)
                log.warning("%s; that group is left out", error)
                return None
        self._failures = 0
        return scores

    def _score(self, task: Task, group: Group, step: int) -> Scores:
        marks = self._chat_codec.sampling.thinking_marks
        texts = texts_of(self._tokenizer, marks, task, group.completions)
        tokens = [each.tokens for each in group.completions]
        state = TrainerState(step, self._steps, step / self._steps)
        key = GradingSpec.within(OWNER, task)
        played = self._chat_codec.played(task, group.prompt, group.completions)
        return self._scorer.score(key, texts, tokens, state, task.opening or "", played, marks)


@asynccontextmanager
async def open_grader(
    config: Config,
    capabilities: Capabilities,
    run: Signed[Run],
    description: Path,
    folder: Path,
    answers: tuple[Source, ...],
) -> AsyncIterator[OwnerGrader]:
    """`folder` has the pages of `answers`. Raises `UserError` if a function cannot work at all."""
    read = reader_of(folder)
    assignments = partial(Assignments, run.digest, replace(recipe_of(run), sources=answers), read)
    with (
        ThreadPoolExecutor(config.grading.parallel) as threads,
        closing(Scorer(config.tasks.sources, capabilities, config.grading)) as scorer,
    ):
        for source in answers:
            if not source.plays:  # A function may read anything of an episode.
                key = GradingSpec.within(OWNER, await TaskPages(read).task(source, 0))
                await asyncio.to_thread(try_once, scorer, key, config)
        yield await asyncio.to_thread(
            OwnerGrader, config, scorer, threads, run, description, assignments
        )


def try_once(scorer: Scorer, key: GradingSpec, config: Config) -> None:
    """A misspelt column should show before any volunteer has worked."""
    if key.columns:
        try:
            scorer.score(key, ["1", "2"], [[0], [0]], TrainerState(0, config.steps))
        except RewardFailed as error:
            raise UserError(f"{error}; it was tried on the completions '1' and '2'") from error


def _metrics(scores: Scores, logged: set[str]) -> list[tuple[str, float]]:
    parts = scores.reply.rewards.items()
    metrics = [(f"rewards/{name}", r) for name, part in parts for r in part if r is not None]
    metrics += [("unscored", float(each is None)) for each in scores.totals]
    for name, value in scores.reply.metrics:
        if name not in logged and len(logged) == _MAX_LOGGED_NAMES:
            warn_once(
                f"log_metric has had {_MAX_LOGGED_NAMES} names, and further ones are left out"
            )
        elif math.isfinite(value):
            logged.add(name)
            metrics.append((f"logged/{name[:_MAX_NAME_LENGTH]}", value))
    return metrics
