"""How far a machine's honest groups are from a validator's prefill of them."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from msgspec import UNSET
from msgspec.structs import replace as replace_field
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.engines.interface import Request
from node.engines.replay import measure
from node.errors import UserError
from node.model.download import find_model
from node.model.loading import context_of, empty_model, safe_settings
from node.model.traits import is_mixture
from node.proof.calibration import CalibrationSample, Honest
from node.proof.checks import AssignedGroup
from node.proof.rollouts import Group
from node.protocol.fields import MAX_SENTENCE, Blob
from node.protocol.run import CandidateRule, Model, Precision, Recipe, Sampling, Source
from node.protocol.tasks import CHUNK_TOKENS, Assignment, Task
from node.runtime.model_files import has_adapter
from node.runtime.scratch import ScratchFolder

_GROUP_SIZE = 4
_LONGEST_OPENING = 128
_OPENINGS = (
    "Problem: What is {} times {}? Solution: Let us work step by step.",
    "def clamp(values, low={}, high={}):",
    "In the year {}, a ship with {} people aboard set out to",
    "Explain why {} and {} may or may not have a common factor.",
)
# Of a run's own prompt only the end is used, so that the time stays bounded.
_LONGEST_PROMPT = 1024
# Samples of these lengths end in a short chunk, whose top values are smaller and round worse.
_SHORT = (2, CHUNK_TOKENS + 1)
# The groups and their samples' length in each round of `sample`.
_ROUNDS = ((32, 2), (16, 8), (16, CHUNK_TOKENS + 1), (16, 128), (4, 512), (2, 2048))
# Other prompts and later policies reach further than a calibration does, so half is kept free.
_FP16_REACH = torch.finfo(torch.float16).max / 2

Prompt = tuple[int, ...]


class Calibration:
    """Makes honest groups of a model and measures them, in a child.

    `tokenizer` stands in for a tokenizer.json that the model's folder lacks.
    """

    def __init__(
        self,
        name: str,
        precision: Precision,
        choice: EngineChoice,
        temperature: float = 1.0,
        seed: int = 0,
        tokenizer: Path | None = None,
        candidates: CandidateRule | None = None,
    ) -> None:
        self._folder = find_model(name)
        if not (self._folder / "tokenizer.json").is_file():
            if tokenizer is None:
                raise UserError(f"{self._folder} lacks tokenizer.json")
            self._add_tokenizer(tokenizer)
        self._name = name
        self._precision = precision
        self._choice = choice
        self._temperature = temperature
        self._candidates = candidates
        self._rng = random.Random(seed)
        self._tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        self._config = empty_model(self._folder, precision, torch.device("meta")).config
        self._context = context_of(self._config)

    def generate(self, groups: int, tokens: int) -> list[AssignedGroup]:
        """The groups that were asked for come first, and as many of each short length follow."""
        most = self._context - min(_LONGEST_OPENING, self._context // 2)
        if tokens > most:
            raise UserError(f"--tokens can be at most {most} for this model")
        policy = self._load(self._precision, self._choice, tokens)
        lengths = (tokens, *(short for short in _SHORT if short < tokens))
        with self._refusing_overflow():
            return [each for n in lengths for each in self._generate(policy, (), groups, n)]

    def check(self, assigned: list[AssignedGroup], on_cpu: bool = False) -> CalibrationSample:
        """Measure these groups. After vLLM, restart the child first: only that frees the device."""
        choice = replace(self._choice, device="cpu") if on_cpu else self._choice
        honest = self._measure(self._load(self._precision, choice), assigned)
        return self._conclude(assigned, honest, choice)

    def sample(self, prompts: Sequence[Prompt], longest: int, seconds: float) -> CalibrationSample:
        """Generate and check ever longer samples with one copy of the model, for about this long.

        The first round is three passes through the model, and runs however long they take. So a
        model that is streamed, where each token costs a pass, is measured on short samples.
        """
        policy = self._load(self._precision, self._choice)
        policy.model(self._folder)
        deadline = time.monotonic() + seconds
        assigned: list[AssignedGroup] = []
        honest: Honest = []
        reached = 0
        _, affordable = _ROUNDS[0]
        for groups, wanted in _ROUNDS:
            tokens = min(wanted, longest, self._context // 2, affordable)
            if tokens <= reached:
                break
            began = time.monotonic()
            with self._refusing_overflow():
                made = self._generate(policy, prompts, groups, tokens)
            assigned += made
            honest = [*honest, *self._measure(policy, made)]
            now = time.monotonic()
            reached = tokens
            affordable = int(tokens * (deadline - now) / (now - began))
        del policy
        return self._conclude(assigned, honest, self._choice)

    def _conclude(
        self, assigned: list[AssignedGroup], honest: Honest, choice: EngineChoice
    ) -> CalibrationSample:
        if not is_mixture(safe_settings(self._folder)):
            return CalibrationSample(self._precision, honest)
        if self._precision == "bf16":
            return CalibrationSample(self._precision, honest, honest)
        return CalibrationSample(
            self._precision, honest, self._measure(self._load("bf16", choice), assigned)
        )

    def _load(self, precision: Precision, choice: EngineChoice, tokens: int = 1) -> LoadedPolicy:
        config = self._config.get_text_config(decoder=True)
        model = Model(self._name[:MAX_SENTENCE], "", "", 0, config.vocab_size, config.hidden_size)
        recipe = Recipe(
            model,
            sampling=Sampling(
                _GROUP_SIZE, tokens, self._temperature, candidate_rule=self._candidates or UNSET
            ),
            sources=(Source("number", 1, 1, Blob("", 1)),),
            longest_prompt=min(_LONGEST_OPENING, self._context - tokens),
            precision=precision,
        )
        # A LoRA run holds one copy of its base, so it may have room for no more.
        return LoadedPolicy(recipe, choice, packs=not has_adapter(self._folder))

    def _generate(
        self, policy: LoadedPolicy, prompts: Sequence[Prompt], groups: int, tokens: int
    ) -> list[AssignedGroup]:
        room = min(_LONGEST_PROMPT, self._context - tokens)
        requests = [
            Request(
                (self._rng.choice(prompts) if prompts else self._opening(slot))[-room:],
                tuple(self._rng.getrandbits(63) for _ in range(_GROUP_SIZE)),
            )
            for slot in range(groups)
        ]
        sampling = replace_field(policy.recipe.sampling, max_tokens=tokens)
        made = policy.engine(self._folder).generate(requests, sampling)
        return [
            (
                Assignment(0, slot, Task(request.prompt, ""), "number", request.seeds),
                Group(slot, request.prompt, tuple(completions), (0.0,) * _GROUP_SIZE),
            )
            for slot, (request, completions) in enumerate(zip(requests, made, strict=True))
        ]

    def _opening(self, slot: int) -> Prompt:
        text = _OPENINGS[slot % len(_OPENINGS)].format(*self._rng.sample(range(10, 2000), 2))
        return tuple(self._tokenizer.encode(text).ids[:_LONGEST_OPENING]) or (0,)

    def _measure(self, policy: LoadedPolicy, assigned: list[AssignedGroup]) -> Honest:
        model = policy.model(self._folder)
        with self._refusing_overflow(), _watching_range(model):
            found = measure(model, assigned, self._temperature, candidates=self._candidates)
        pairs = zip(found, assigned, strict=True)
        return [(measured.statistics, group.token_count) for measured, (_, group) in pairs]

    @contextmanager
    def _refusing_overflow(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError as error:
            advice = "use the precision bf16" if self._precision == "fp16" else "check its weights"
            raise UserError(
                f"the model {self._name} overflows in {self._precision}: {error}; {advice}"
            ) from error

    def _add_tokenizer(self, tokenizer: Path) -> None:
        self._scratch = ScratchFolder()
        original = self._folder
        self._folder = self._scratch.path
        for path in (*original.iterdir(), tokenizer):
            (self._folder / path.name).symlink_to(path.absolute())


@contextmanager
def _watching_range(model: PreTrainedModel) -> Iterator[None]:
    """Raises if a module's fp16 output comes near the largest value, where rounding decides."""
    peaks: list[torch.Tensor] = []

    def note(_: torch.nn.Module, __: object, output: object) -> None:
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, torch.Tensor) and first.dtype == torch.float16 and first.numel():
            peaks[:] = [torch.stack([*peaks, first.abs().max()]).max()]

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.callback(module.register_forward_hook(note).remove)
        yield
    peak = float(peaks[0]) if peaks else 0.0
    if not peak <= _FP16_REACH:  # It may be NaN.
        raise FloatingPointError(f"its activations reach {peak:g}, and {_FP16_REACH:g} is safe")
