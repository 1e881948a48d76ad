"""From assignments to graded groups."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from node.compute.grading import grade_completions
from node.compute.policy import LoadedPolicy
from node.engines.interface import Engine, Request
from node.proof.rollouts import Completion, Group
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment
from node.rewards.grading import Graders

# `advance` returns this often. A return costs the engine about a millisecond.
_TURN_SECONDS = 0.25


class Generator:
    """A worker calls `load`, and then `advance` for as long as it has slots of that policy."""

    def __init__(self, policy: LoadedPolicy, graders: Graders) -> None:
        self.recipe = policy.recipe
        self._policy = policy
        self._graders = graders
        self._engine: Engine | None = None
        self._decoding: dict[int, Assignment] = {}
        # A grader mostly waits for another process, so the engine decodes meanwhile.
        self._grader = ThreadPoolExecutor(1)
        self._grading: dict[int, Future[Group]] = {}

    def load(self, folder: Path) -> int:
        """Gives up whatever is in hand. Returns how many groups keep the engine busy."""
        if self._engine:
            self._engine.clear()
        for grading in self._grading.values():
            grading.cancel()
        self._decoding, self._grading = {}, {}
        self._engine, sampling = self._policy.engine(folder), self.recipe.sampling
        samples = self._engine.capacity(sampling, self.recipe.longest_prompt)
        return max(1, samples // sampling.group_size)

    def advance(self, entering: Sequence[Mapping[int, Assignment]]) -> dict[int, Group] | None:
        """Takes in slates of assignments by their tickets, and returns the groups that have ended.

        It returns None in a new process, which has lost all that the last one had in hand.
        """
        if self._engine is None:
            return None
        for slate in entering:
            for ticket, each in slate.items():
                self._engine.add(ticket, _request_for(each), self.recipe.sampling)
            self._decoding |= slate
        deadline = time.monotonic() + _TURN_SECONDS
        while self._decoding and time.monotonic() < deadline:
            for ticket, completions in self._engine.advance().items():
                assignment = self._decoding.pop(ticket)
                self._grading[ticket] = self._grader.submit(self.graded, assignment, completions)
        wait(self._grading.values(), max(0.0, deadline - time.monotonic()))
        graded = [ticket for ticket, grading in self._grading.items() if grading.done()]
        return {ticket: self._grading.pop(ticket).result() for ticket in graded}

    def make_groups(
        self, folder: Path, assignments: list[Assignment], sampling: Sampling
    ) -> list[Group]:
        """These groups from start to end. No other may be in hand."""
        generated = self._policy.engine(folder).generate(
            [*map(_request_for, assignments)], sampling
        )
        return [self.graded(*pair) for pair in zip(assignments, generated, strict=True)]

    def graded(self, assignment: Assignment, completions: Sequence[Completion]) -> Group:
        found = grade_completions(self._graders, self._policy.tokenizer, assignment, completions)
        rewards = tuple(reward or 0.0 for reward in found)
        return Group(assignment.slot, assignment.task.prompt, tuple(completions), rewards)


def _request_for(assignment: Assignment) -> Request:
    return Request(assignment.task.prompt, assignment.seeds)
