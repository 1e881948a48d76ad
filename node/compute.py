"""The heavy half of the inference and validator roles. It runs in a child of the daemon."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from node.engines.interface import Request
from node.engines.torch_engine import TorchEngine
from node.errors import Refused
from node.proof import checks
from node.proof.rollouts import Completion, Group, read_groups, write_groups
from node.protocol.pool import Finding
from node.protocol.run import Recipe, Sampling, Thresholds
from node.protocol.tasks import Assignment
from node.rewards.grading import Grader


class Compute:
    """Keeps one policy loaded. Every call names the folder of the policy that it is about."""

    engine: TorchEngine
    tokenizer: Tokenizer

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._grader = Grader()
        self._loaded: Path | None = None

    def load(self, folder: Path) -> None:
        if self._loaded is None:
            self.engine = TorchEngine(folder, self.recipe.precision)
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif self._loaded != folder:
            self._loaded = None  # A swap that fails half way leaves the weights of neither.
            self.engine.load(folder)
        self._loaded = folder

    def warm_up(self) -> None:
        """Returns once the libraries are imported."""

    def roll_out(self, folder: Path, assignments: list[Assignment]) -> bytes:
        """A Parquet file with a graded group for each assignment."""
        self.load(folder)
        return write_groups(self.make_groups(assignments, self.recipe.sampling))

    def make_groups(self, assignments: list[Assignment], sampling: Sampling) -> list[Group]:
        requests = [Request(each.task.prompt, each.seeds) for each in assignments]
        generated = self.engine.generate(requests, sampling)
        return [self.graded(*pair) for pair in zip(assignments, generated, strict=True)]

    def graded(self, assignment: Assignment, completions: Sequence[Completion]) -> Group:
        rewards = tuple(reward or 0.0 for reward in self._grade(assignment, completions))
        return Group(assignment.slot, assignment.task.prompt, tuple(completions), rewards)

    def accuracy(self, folder: Path, assignments: list[Assignment], greedy: Sampling) -> float:
        self.load(folder)
        groups = self.make_groups(assignments, greedy)
        return sum(group.rewards[0] for group in groups) / len(groups)

    def validate(
        self, folder: Path, work: list[tuple[list[Assignment], bytes]], thresholds: Thresholds
    ) -> list[list[Finding]]:
        """For each submission's assignments and Parquet file, a finding for each group."""
        self.load(folder)
        findings: dict[tuple[int, int], Finding] = {}
        claims: dict[tuple[int, int], checks.Claim] = {}
        for number, (assignments, parquet) in enumerate(work):
            slots = range(assignments[0].slot, assignments[-1].slot + 1)
            try:
                groups = read_groups(parquet, slots, self.recipe)
            except Refused as refusal:
                unread = Finding("inconclusive", refusal.reason, refusal.detail[:400])
                findings |= {(number, slot): unread for slot in slots}
                continue
            for assignment, group in zip(assignments, groups, strict=True):
                if failure := checks.check_form(assignment, group, self.recipe.sampling):
                    findings[number, group.slot] = failure
                else:
                    claims[number, group.slot] = (assignment, group)

        temperature = self.recipe.sampling.temperature
        measured = checks.measure(self.engine.model, list(claims.values()), temperature)
        for (place, (assignment, group)), figures in zip(claims.items(), measured, strict=True):
            finding = checks.judge(figures, thresholds)
            if finding.judgement != "fraud":
                regraded = self._grade(assignment, group.completions)
                finding = checks.check_rewards(group, regraded) or finding
            findings[place] = finding
        return [[findings[n, each.slot] for each in item[0]] for n, item in enumerate(work)]

    def _grade(
        self, assignment: Assignment, completions: Sequence[Completion]
    ) -> list[float | None]:
        texts = [self.tokenizer.decode(list(completion.tokens)) for completion in completions]
        rewards = {
            text: self._grader.grade(assignment.reward, text, assignment.task.answer)
            for text in set(texts)
        }
        return [rewards[text] for text in texts]
