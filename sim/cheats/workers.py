"""Dishonest workers. All else about a cheating node is the production daemon.

Each also makes the honest groups, and notes in its home which of its own differ. That is how the
simulator knows what was forged without asking a validator.
"""

import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace as replace_field

from node.compute.generator import Generator
from node.engines.interface import Request
from node.engines.torch.engine import TorchEngine
from node.model.loading import build_model
from node.model.prefill import Sample, prefill
from node.proof.rollouts import Completion, Group
from node.proof.toploc import build_proofs
from node.protocol.tasks import Assignment
from node.runtime.files import write_atomically
from node.runtime.model_files import ADAPTED
from node.runtime.scratch import ScratchFolder
from sim.cheats.confessions import HOME_VARIABLE, SPEED_VARIABLE, confess
from sim.cheats.practice import is_practice


class LeaseByLease(Generator):
    """Makes each lease whole before the next, so that it can use the engine as it likes."""

    _folder: Path | None = None

    def fill(self, folder: Path, assignments: list[Assignment]) -> list[Group]:
        raise NotImplementedError

    def load(self, folder: Path, is_greedy: bool = False) -> int:
        self._folder = folder
        self._leases = deque[Mapping[int, Assignment]]()
        return super().load(folder)

    def advance(self, entering: Sequence[Mapping[int, Assignment]]) -> dict[int, Group] | None:
        if self._folder is None:
            return None
        self._leases += entering
        lease = self._leases.popleft()
        return dict(zip(lease, self.fill(self._folder, [*lease.values()]), strict=True))


class Cheat(LeaseByLease):
    """A worker that submits what `forge` makes, except in practice, and confesses to it."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        raise NotImplementedError

    def fill(self, folder: Path, assignments: list[Assignment]) -> list[Group]:
        honest = self.make_groups(folder, assignments, self.recipe.sampling)
        forged = zip(assignments, self.forge(folder, assignments, honest), honest, strict=True)
        groups = [true if is_practice(each) else made for each, made, true in forged]
        triples = zip(assignments, groups, honest, strict=True)
        confess(each for each, made, true in triples if made != true)
        return groups

    @torch.inference_mode()
    def proved(
        self, folder: Path, assignment: Assignment, samples: Sequence[Sequence[int]]
    ) -> Group:
        """A group of any tokens, with true rewards and the valid proofs of a true prefill."""
        tokens = [tuple(each) for each in samples]
        completions = {}
        model = self._policy.model(folder)
        for part in prefill(model, [Sample(assignment.task.prompt, each) for each in tokens]):
            for n, rows in zip(part.pack.numbers, part.rows.split(part.pack.lengths), strict=True):
                completions[n] = Completion(tokens[n], tuple(build_proofs(part.hidden[rows])))
        return self.graded(assignment, [completions[n] for n in range(len(tokens))])

    def encode(self, text: str) -> list[int]:
        return list(self._policy.tokenizer.encode(text, add_special_tokens=False).ids)


class _OtherWeights(Cheat):
    """Draws with the right seeds from the wrong weights."""

    _fake: TorchEngine | None = None

    def tamper(self, engine: TorchEngine, folder: Path) -> None:
        """The engine has the weights of the last call, or at first those of this policy."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        self._fake = self._fake or TorchEngine(build_model(folder, self.recipe.precision))
        self.tamper(self._fake, folder)
        requests = [Request(each.task.prompt, each.seeds) for each in work]
        return list(map(self.graded, work, self._fake.generate(requests, self.recipe.sampling)))


class OldWeights(_OtherWeights):
    """Keeps the first policy that it was given."""


class NoAdapter(_OtherWeights):
    """Runs the base of a LoRA run alone."""

    def tamper(self, engine: TorchEngine, folder: Path) -> None:
        with ScratchFolder() as base:
            for path in folder.iterdir():
                if path.name != ADAPTED:
                    (base / path.name).symlink_to(path)
            engine.load(base)


class AnotherModel(_OtherWeights):
    """The same architecture, with random matrices."""

    def tamper(self, engine: TorchEngine, folder: Path) -> None:
        for weight in engine.model.parameters():
            if weight.ndim == 2:
                weight.normal_(std=0.02)


class QuantisedWeights(_OtherWeights):
    """Rounds every matrix to int8, with a scale for each row."""

    bits = 8

    def tamper(self, engine: TorchEngine, folder: Path) -> None:
        engine.load(folder)
        for weight in engine.model.parameters():
            if weight.ndim == 2:
                scale = weight.float().abs().amax(1, keepdim=True) / (2 ** (self.bits - 1) - 1)
                weight.copy_((weight / scale.clamp(min=1e-12)).round() * scale)


class AlteredPrompt(Cheat):
    """Changes the last digit of the prompt, and claims to have used the assigned one."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        digits = [token for digit in "0123456789" for token in self.encode(digit)]
        altered = []
        for each in work:
            prompt = list(each.task.prompt)
            place = max((n for n, token in enumerate(prompt) if token in digits), default=0)
            prompt[place] = digits[1] if prompt[place] == digits[0] else digits[0]
            altered.append(replace(each, task=replace_field(each.task, prompt=tuple(prompt))))
        groups = self.make_groups(folder, altered, self.recipe.sampling)
        return [
            replace(made, prompt=true.prompt) for made, true in zip(groups, honest, strict=True)
        ]


class ChosenPrompts(Cheat):
    """Fills every slot with the first task that it was given."""

    _first: Assignment | None = None

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        self._first = self._first or work[0]
        chosen = [replace(each, task=self._first.task) for each in work]
        groups = zip(self.make_groups(folder, chosen, self.recipe.sampling), honest, strict=True)
        return [true if made.prompt == true.prompt else made for made, true in groups]


class PlantedAnswer(Cheat):
    """Writes the right answer over every other sample. Only the replay of the draws can tell."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        sampling = self.recipe.sampling
        groups = []
        endings = [
            token for token in [*self.encode("."), *sampling.stop] if sampling.stops_at(token)
        ]
        for assignment, group in zip(work, honest, strict=True):
            answer = self.encode(assignment.task.answer)
            planted = [*answer, endings[0]] if endings else answer * sampling.max_tokens
            samples: list[Sequence[int]] = [each.tokens for each in group.completions]
            samples[::2] = [planted[: sampling.max_tokens]] * len(samples[::2])
            groups.append(self.proved(folder, assignment, samples))
        return groups


class BestOfN(Cheat):
    """Draws each sample a second time with a seed of its own, and keeps the better."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        again = [replace(each, seeds=tuple(seed ^ 1 for seed in each.seeds)) for each in work]
        others = self.make_groups(folder, again, self.recipe.sampling)
        groups = []
        for assignment, *both in zip(work, honest, others, strict=True):
            best = [
                max(both, key=lambda group: group.rewards[n]).completions[n]
                for n in range(len(assignment.seeds))
            ]
            groups.append(self.graded(assignment, best))
        return groups


class WrongTemperature(Cheat):
    """Samples at this share of the run's temperature."""

    factor = 0.5

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        sampling = self.recipe.sampling
        cooler = replace_field(sampling, temperature=sampling.temperature * self.factor)
        return self.make_groups(folder, work, cooler)


class EarlyStop(Cheat):
    """Ends each group's longest sample at half its length, with a stop token if the run has one."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        groups = []
        for assignment, group in zip(work, honest, strict=True):
            samples = [list(each.tokens) for each in group.completions]
            longest = max(samples, key=len)
            longest[max(1, len(longest) // 2) :] = sorted(self.recipe.sampling.stop)[-1:]
            groups.append(self.proved(folder, assignment, samples))
        return groups


class InflatedReward(Cheat):
    """Claims a reward of 1 for each group's worst sample."""

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        def inflate(rewards: list[float]) -> tuple[float, ...]:
            rewards[rewards.index(min(rewards))] = 1.0
            return tuple(rewards)

        return [replace(group, rewards=inflate(list(group.rewards))) for group in honest]


class Overheard(LeaseByLease):
    """Honest, but its newest groups lie where `CopiedSubmission` finds them."""

    def fill(self, folder: Path, assignments: list[Assignment]) -> list[Group]:
        groups = self.make_groups(folder, assignments, self.recipe.sampling)
        write_atomically(_leak(), msgspec.msgpack.encode(groups), durable=False)
        return groups


class Slowed(LeaseByLease):
    """Honest, but no faster than the simulator says."""

    def fill(self, folder: Path, assignments: list[Assignment]) -> list[Group]:
        began = time.monotonic()
        groups = self.make_groups(folder, assignments, self.recipe.sampling)
        seconds = sum(group.token_count for group in groups) / float(os.environ[SPEED_VARIABLE])
        time.sleep(max(0.0, began + seconds - time.monotonic()))
        return groups


class CopiedSubmission(Cheat):
    """Puts its own slot numbers on another node's groups."""

    def overhear(self) -> list[Group]:
        while not _leak().exists():
            time.sleep(0.1)
        return msgspec.msgpack.decode(_leak().read_bytes(), type=list[Group])

    def forge(self, folder: Path, work: list[Assignment], honest: list[Group]) -> list[Group]:
        theirs = self.overhear()
        return [replace(theirs[n % len(theirs)], slot=each.slot) for n, each in enumerate(work)]


def _leak() -> Path:
    return Path(os.environ[HOME_VARIABLE]).parent / "overheard"


WORKERS: dict[str, type[Generator]] = {
    "another-model": AnotherModel,
    "quantised-weights": QuantisedWeights,
    "old-weights": OldWeights,
    "no-adapter": NoAdapter,
    "altered-prompt": AlteredPrompt,
    "chosen-prompts": ChosenPrompts,
    "planted-answer": PlantedAnswer,
    "best-of-n": BestOfN,
    "wrong-temperature": WrongTemperature,
    "early-stop": EarlyStop,
    "inflated-reward": InflatedReward,
    "copied-submission": CopiedSubmission,
}
