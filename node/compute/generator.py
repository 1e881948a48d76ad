"""From assignments to graded groups."""

from collections.abc import Sequence
from pathlib import Path

from node.compute.grading import grade_completions
from node.compute.policy import LoadedPolicy
from node.engines.interface import Request
from node.proof.rollouts import Completion, Group, write_groups
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment
from node.rewards.grading import Graders


class Generator:
    def __init__(self, policy: LoadedPolicy, graders: Graders) -> None:
        self.recipe = policy.recipe
        self._policy = policy
        self._graders = graders

    def roll_out(self, folder: Path, assignments: list[Assignment]) -> bytes:
        """A Parquet file with a graded group for each assignment."""
        return write_groups(self.make_groups(folder, assignments, self.recipe.sampling))

    def make_groups(
        self, folder: Path, assignments: list[Assignment], sampling: Sampling
    ) -> list[Group]:
        requests = [Request(each.task.prompt, each.seeds) for each in assignments]
        generated = self._policy.engine(folder).generate(requests, sampling)
        return [self.graded(*pair) for pair in zip(assignments, generated, strict=True)]

    def graded(self, assignment: Assignment, completions: Sequence[Completion]) -> Group:
        found = grade_completions(self._graders, self._policy.tokenizer, assignment, completions)
        rewards = tuple(reward or 0.0 for reward in found)
        return Group(assignment.slot, assignment.task.prompt, tuple(completions), rewards)

    def accuracy(self, folder: Path, assignments: list[Assignment], greedy: Sampling) -> float:
        groups = self.make_groups(folder, assignments, greedy)
        return sum(group.rewards[0] for group in groups) / len(groups)
