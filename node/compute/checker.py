"""The heavy half of the inference and validator roles. It runs in a child of the daemon."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from node.engines.choice import EngineChoice
from node.engines.interface import Engine, Request
from node.engines.torch_engine import TorchEngine
from node.errors import Refused
from node.proof import checks
from node.proof.rollouts import Completion, Group, read_groups, write_groups
from node.proof.thresholds import judge
from node.protocol.fields import MAX_SENTENCE
from node.protocol.pool import MAX_WITNESSES, Finding
from node.protocol.run import Recipe, Sampling, Thresholds
from node.protocol.tasks import Assignment, Check
from node.rewards.abilities import Abilities
from node.rewards.grading import Grader, is_repeatable


class Compute:
    """Keeps one policy loaded. Every call names the folder of the policy that it is about.

    Validation always runs on torch, whichever engine generates.
    """

    tokenizer: Tokenizer

    def __init__(
        self, recipe: Recipe, choice: EngineChoice | None = None, abilities: Abilities | None = None
    ) -> None:
        self.recipe = recipe
        self._choice = choice or EngineChoice()
        self._grader = Grader(abilities)
        self._engines: dict[str, Engine] = {}
        self._loaded: dict[str, Path] = {}

    def warm_up(self) -> None:
        """Returns once the libraries are imported."""

    def engine(self, folder: Path, name: str | None = None) -> Engine:
        name = name or self._choice.name
        if name not in self._engines:
            self._engines[name] = self._start(folder, name)
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif self._loaded.pop(name, None) != folder:  # A failed swap leaves neither's weights.
            self._engines[name].load(folder)
        self._loaded[name] = folder
        return self._engines[name]

    def model(self, folder: Path) -> PreTrainedModel:
        engine = self.engine(folder, "torch")
        assert isinstance(engine, TorchEngine)
        return engine.model

    def roll_out(self, folder: Path, assignments: list[Assignment]) -> bytes:
        """A Parquet file with a graded group for each assignment."""
        return write_groups(self.make_groups(folder, assignments, self.recipe.sampling))

    def make_groups(
        self, folder: Path, assignments: list[Assignment], sampling: Sampling
    ) -> list[Group]:
        requests = [Request(each.task.prompt, each.seeds) for each in assignments]
        generated = self.engine(folder).generate(requests, sampling)
        return [self.graded(*pair) for pair in zip(assignments, generated, strict=True)]

    def graded(self, assignment: Assignment, completions: Sequence[Completion]) -> Group:
        rewards = tuple(reward or 0.0 for reward in self._grade(assignment, completions))
        return Group(assignment.slot, assignment.task.prompt, tuple(completions), rewards)

    def accuracy(self, folder: Path, assignments: list[Assignment], greedy: Sampling) -> float:
        groups = self.make_groups(folder, assignments, greedy)
        return sum(group.rewards[0] for group in groups) / len(groups)

    def validate(
        self, folder: Path, work: list[Check], thresholds: Thresholds
    ) -> list[list[Finding]]:
        """For each file, a finding for each of its groups."""
        claims: list[checks.Claim] = []
        unread: dict[int, Finding] = {}
        for number, check in enumerate(work):
            slots = [assignment.slot for assignment in check.assignments]
            try:
                groups = read_groups(check.parquet, slots, self.recipe, check.has_proofs)
                claims += zip(check.assignments, groups, strict=True)
            except Refused as refusal:
                unread[number] = Finding(
                    "inconclusive", refusal.reason, refusal.detail[:MAX_SENTENCE]
                )
        findings = iter(self.judge(folder, claims, thresholds, self.recipe.sampling))
        return [
            [unread.get(number) or next(findings) for _ in check.assignments]
            for number, check in enumerate(work)
        ]

    def self_test(self, folder: Path, own: Check, thresholds: Thresholds) -> list[Finding]:
        return self.validate(folder, [own], thresholds)[0]

    def judge(
        self,
        folder: Path,
        claims: Sequence[checks.Claim],
        thresholds: Thresholds,
        sampling: Sampling,
    ) -> list[Finding]:
        """The cheap checks come first, and only the groups that pass them are prefilled."""
        model = self.model(folder)
        failures = [checks.check_form(*claim, sampling) for claim in claims]
        sound = [claim for claim, failure in zip(claims, failures, strict=True) if not failure]
        measurements = iter(checks.measure(model, sound, sampling.temperature))
        return [
            failure or self._conclude(*claim, next(measurements), thresholds, sampling)
            for claim, failure in zip(claims, failures, strict=True)
        ]

    def _conclude(
        self,
        assignment: Assignment,
        group: Group,
        measured: checks.Measurement,
        thresholds: Thresholds,
        sampling: Sampling,
    ) -> Finding:
        numeric = judge(measured.figures, group.token_count, thresholds)
        finding = numeric
        if numeric.judgement != "fraud":
            regraded = self._grade(assignment, group.completions)
            rewards = checks.check_rewards(group, regraded, is_repeatable(assignment.reward))
            found = [numeric, rewards, checks.check_endings(group, measured, sampling)]
            # A marginal figure must not hide behind a lesser doubt: it counts against the key.
            ranks = {"fraud": 0, "inconclusive": 1, "accepted": 2}
            finding = min(
                filter(None, found), key=lambda f: (ranks[f.judgement], not f.is_marginal)
            )
        witnesses = tuple(witness for _, witness in sorted(measured.witnesses.items()))
        return replace(finding, figures=numeric.figures, witnesses=witnesses[:MAX_WITNESSES])

    def _grade(
        self, assignment: Assignment, completions: Sequence[Completion]
    ) -> list[float | None]:
        tokens = [list(completion.tokens) for completion in completions]
        texts = [self.tokenizer.decode(each) for each in tokens]
        # Some templates open the thinking in the prompt. If it never ends, there is no answer.
        if self.tokenizer.decode(list(assignment.task.prompt[-8:])).rstrip().endswith("<think>"):
            texts = [f"<think>{text}" for text in texts]
        return self._grader.grade(assignment.reward, texts, assignment.task.answer, tokens)

    def _start(self, folder: Path, name: str) -> Engine:
        if name == "torch":
            return TorchEngine(folder, self.recipe.precision)
        from node.engines.vllm_engine import VllmEngine

        longest = self.recipe.longest_prompt + self.recipe.sampling.max_tokens
        return VllmEngine(folder, self.recipe.precision, longest, self._choice.tensor_parallel)
