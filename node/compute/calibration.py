"""`intellect-node calibrate`: how far a machine's honest groups are from a validator's prefill."""

import random

import torch
from tokenizers import Tokenizer

from node.compute.generator import Generator
from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.engines.model import build_model, safe_settings
from node.engines.replay import measure
from node.engines.weights import find_model
from node.errors import UserError
from node.proof.checks import AssignedGroup
from node.protocol.fields import MAX_SENTENCE, Blob
from node.protocol.run import Model, Precision, Recipe, Sampling, Source, precision_keys
from node.protocol.tasks import Assignment, Task
from node.protocol.thresholds import Figures
from node.rewards.grading import Graders

_GROUP_SIZE = 4
_LONGEST_PROMPT = 128
_OPENINGS = (
    "Problem: What is {} times {}? Solution: Let us work step by step.",
    "def clamp(values, low={}, high={}):",
    "In the year {}, a ship with {} people aboard set out to",
    "Explain why {} and {} may or may not have a common factor.",
)


class Calibration:
    """Runs in a child, which is restarted between the two calls, so that one model is loaded."""

    def __init__(self, name: str, precision: Precision, tokens: int) -> None:
        self._folder = folder = find_model(name)
        if not (folder / "tokenizer.json").is_file():
            raise UserError(f"{folder} lacks tokenizer.json")
        settings = safe_settings(folder)
        context = settings.get("max_position_embeddings") or settings.get("n_positions")
        if context and tokens + _LONGEST_PROMPT > context:
            raise UserError(f"--tokens can be at most {context - _LONGEST_PROMPT} for this model")
        model = Model(name[:MAX_SENTENCE], "", "", 0, settings["vocab_size"], 1)
        sources = (Source("number", 1, 1, Blob("", 1)),)
        sampling = Sampling(_GROUP_SIZE, tokens, 1.0)
        self._recipe = Recipe(
            model,
            sampling=sampling,
            sources=sources,
            longest_prompt=_LONGEST_PROMPT,
            **precision_keys(precision),
        )

    def generate(self, engine: EngineChoice, groups: int, seed: int) -> list[AssignedGroup]:
        rng = random.Random(seed)
        tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        assignments = []
        for slot in range(groups):
            text = _OPENINGS[slot % len(_OPENINGS)].format(*rng.sample(range(10, 2000), 2))
            task = Task(tuple(tokenizer.encode(text).ids[:_LONGEST_PROMPT]), "")
            seeds = tuple(rng.getrandbits(63) for _ in range(_GROUP_SIZE))
            assignments.append(Assignment(0, slot, task, "number", seeds))
        generator = Generator(LoadedPolicy(self._recipe, engine), Graders())
        made = generator.make_groups(self._folder, assignments, self._recipe.sampling)
        return list(zip(assignments, made, strict=True))

    def measure(self, assigned: list[AssignedGroup], on_cpu: bool) -> list[tuple[Figures, int]]:
        device = torch.device("cpu") if on_cpu else None
        model = build_model(self._folder, self._recipe.computes_in, device)
        pairs = zip(measure(model, assigned, 1.0), assigned, strict=True)
        return [(measured.figures, group.token_count) for measured, (_, group) in pairs]
