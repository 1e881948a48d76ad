"""From assignments to graded groups."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as replace_field

from node.compute.driver import Driver
from node.compute.grading import reported_rewards
from node.compute.policy import LoadedPolicy
from node.engines.interface import Engine
from node.environments.processes import EnvHosts
from node.environments.runner import EpisodeRunner
from node.proof.rollouts import Completion, Group
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment
from node.rewards.grading import Graders
from node.rewards.rewards import Rewards
from node.rewards.scores import RewardFailed, as_sentence
from node.runtime.output import printable

# `advance` returns this often. A return costs the engine about a millisecond.
_TURN_SECONDS = 0.25

log = logging.getLogger(__name__)


class Generator:
    """The part of a compute process that makes groups.

    A worker calls `load`, and then `advance` for as long as it has slots of that policy. Other jobs
    may run between those calls. One that `evaluates` has its samples apart from a worker's.
    """

    def __init__(self, policy: LoadedPolicy, graders: Graders, evaluates: bool = False) -> None:
        self.recipe = policy.recipe
        self._evaluates = evaluates
        self._policy = policy
        self._rewards = Rewards(graders)
        self._env_hosts = EnvHosts(graders.capabilities)
        self._driver: Driver | None = None
        self._decoding: dict[int, Assignment] = {}
        # A grader mostly waits for another process, so the engine decodes meanwhile.
        self._grading_thread = ThreadPoolExecutor(1)
        self._grading: dict[int, Future[Group]] = {}
        # Since the engine was last idle.
        self._seconds = 0.0
        self._tokens = 0.0
        self._best_speed = 0.0

    def load(self, folder: Path, is_greedy: bool = False) -> int:
        """Gives up whatever is in hand. Returns how many groups keep the engine busy."""
        if self._driver:
            self._driver.clear()
        for grading in self._grading.values():
            grading.cancel()
        self._decoding = {}
        self._grading = {}
        self._loaded = folder
        engine = self._engine(folder)
        sampling = self.recipe.sampling
        if is_greedy:
            sampling = replace_field(sampling, temperature=0.0)
        self._driver = self._new_driver(folder, sampling, EpisodeRunner)
        return max(1, engine.capacity(sampling, self.recipe.longest_prompt) // sampling.group_size)

    def advance(self, entering: Sequence[Mapping[int, Assignment]]) -> dict[int, Group] | None:
        """Takes in leases of assignments by their tickets, and returns the groups that have ended.

        It returns None in a new process, which has lost all that the last one had in hand.
        """
        if self._driver is None:
            return None
        if not self._decoding:
            self._seconds = 0.0
            self._tokens = 0.0
        for lease in entering:
            for ticket, each in lease.items():
                self._driver.add(ticket, each)
            self._decoding |= lease
        self._engine(self._loaded)  # Another job may have had the device since the last call.
        began = time.monotonic()
        deadline = began + _TURN_SECONDS
        while self._decoding and time.monotonic() < deadline:
            for ticket, group in self._driver.advance().items():
                assignment = self._decoding.pop(ticket)
                self._grading[ticket] = self._grading_thread.submit(
                    self._rewarded, assignment, group
                )
                self._tokens += tokens_in_training(group, self.recipe.sampling.group_size)
                seconds = self._seconds + time.monotonic() - began
                self._best_speed = max(self._best_speed, self._tokens / seconds)
        self._seconds += time.monotonic() - began
        wait(self._grading.values(), max(0.0, deadline - time.monotonic()))
        graded = [ticket for ticket, grading in self._grading.items() if grading.done()]
        return {ticket: self._grading.pop(ticket).result() for ticket in graded}

    def speed(self) -> float:
        """The most tokens a second that it has made since any time when it was idle, or else 0.

        A mean would be too low for a machine alone: in a swarm, its batches are seldom full.
        """
        return self._best_speed

    def is_decoding(self) -> bool:
        """False while all that is in hand waits for environments or graders."""
        return bool(self._driver and self._driver.is_decoding)

    def make_groups(
        self,
        folder: Path,
        assignments: list[Assignment],
        sampling: Sampling,
        runner_class: type[EpisodeRunner] = EpisodeRunner,
    ) -> list[Group]:
        """These groups from start to end. No other may be in hand."""
        driver = self._new_driver(folder, sampling, runner_class)
        made: dict[int, Group] = {}
        try:
            for ticket, assignment in enumerate(assignments):
                driver.add(ticket, assignment)
            while driver.is_busy:
                made |= driver.advance()
        finally:
            driver.clear()
        return [self._rewarded(each, made[ticket]) for ticket, each in enumerate(assignments)]

    def graded(self, assignment: Assignment, completions: Sequence[Completion]) -> Group:
        group = Group(assignment.slot, assignment.task.prompt, tuple(completions), ())
        return self._rewarded(assignment, group)

    def _rewarded(self, assignment: Assignment, group: Group) -> Group:
        failure = group.failure
        if not failure:
            tokenizer = self._policy.tokenizer
            marks = self.recipe.sampling.thinking_marks
            try:
                found = reported_rewards(
                    self._rewards, tokenizer, marks, assignment, group.completions
                )
                return replace(group, rewards=tuple(reward or 0.0 for reward in found))
            except RewardFailed as error:
                failure = as_sentence(error)
        log.warning("%s; that group is dropped", printable(failure))
        return Group(group.slot, (), (), (), failure=failure)

    def _new_driver(
        self, folder: Path, sampling: Sampling, runner_class: type[EpisodeRunner]
    ) -> Driver:
        engine = self._engine(folder)  # The tokenizer comes with it.
        chat_codec = self._policy.chat_codec(sampling)

        def new_runner(assignment: Assignment) -> EpisodeRunner:
            return runner_class(assignment, self._env_hosts, chat_codec, self.recipe.longest_prompt)

        return Driver(engine, chat_codec, new_runner)

    def _engine(self, folder: Path) -> Engine:
        return self._policy.engine(folder, self._evaluates)


def tokens_in_training(group: Group, group_size: int) -> float:
    """The tokens that the work on this group would have given in groups of that size.

    An evaluation reads a whole prompt for each answer, and so makes far fewer where answers are
    short. A prompt's token is taken to cost what a drawn one does.
    """
    prompt = len(group.prompt)
    in_whole_group = group.token_count * group_size / len(group.completions)
    return (prompt + group.token_count) * in_whole_group / (prompt + in_whole_group)
