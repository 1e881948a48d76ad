"""Honest groups of any shape from a small random model, and the thresholds calibrated for it."""

import random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from node.compute.calibration import Calibration
from node.engines.choice import EngineChoice
from node.engines.interface import Request
from node.engines.replay import measure
from node.model.prefill import Sample, prefill
from node.proof.calibration import suggest
from node.proof.rollouts import Completion, Group
from node.proof.toploc import build_proofs
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from tests.support.devices import with_stop_strings
from tests.support.models import random_model, torch_engine


def whole_model(architecture, folder, change=None, **settings):
    """With a tokenizer of single characters. `change` may edit its weights, by name."""
    random_model(architecture, folder, **{"max_position_embeddings": 16384} | settings)
    tokenizer = Tokenizer(models.BPE({chr(n): n for n in range(128)}, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    if change:
        change(weights)
    published = {name: each.bfloat16() for name, each in weights.items()}
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    return folder


def large_key_biases(weights):
    """As Qwen2 has them: in the dimensions that the rotary embedding turns most slowly."""
    for name, bias in weights.items():
        if name.endswith("k_proj.bias"):
            bias.view(2, 2, -1)[:, :, -1] = 300


def surveyed(folder, precision, groups=16, tokens=128, candidates=None):
    """What `intellect-node calibrate` sees."""
    calibration = Calibration(str(folder), precision, EngineChoice(), candidates=candidates)
    return calibration.check(calibration.generate(groups, tokens))


def calibrated(folder, precision, candidates=None):
    return suggest(surveyed(folder, precision, candidates=candidates))


class Worker:
    def __init__(self, folder, precision, seed=1):
        self.engine, self._rng = torch_engine(folder, precision), random.Random(seed)

    def groups(self, count, size, tokens, prompt=0, **rules):
        """Each after its assignment. A prompt has a few tokens more than `prompt`.

        `rules` are further fields of the sampling.
        """
        rng = self._rng
        requests = [
            Request(
                tuple(rng.choices(range(128), k=prompt + rng.randint(4, 40))),
                tuple(rng.getrandbits(63) for _ in range(size)),
            )
            for _ in range(count)
        ]
        sampling = Sampling(size, tokens, 1.0, **rules)
        made = self.engine.generate(with_stop_strings(requests, sampling), sampling)
        return [
            (
                Assignment(0, slot, Task(request.prompt, ""), "number", request.seeds),
                Group(slot, request.prompt, tuple(completions), (0.0,) * size),
            )
            for slot, (request, completions) in enumerate(zip(requests, made, strict=True))
        ]

    @torch.inference_mode()
    def planted(self, assignment, group, length=16):
        """The last tokens of its first sample are of the worker's choice, and truly proved."""
        tokens = (*group.completions[0].tokens[:-length], *self._rng.choices(range(128), k=length))
        (part,) = prefill(self.engine.model, [Sample(group.prompt, tokens)])
        forged = Completion(tokens, tuple(build_proofs(part.hidden[part.rows])))
        completions = (forged, *group.completions[1:])
        return assignment, Group(group.slot, group.prompt, completions, group.rewards)

    def statistics(self, assigned, candidates=None):
        pairs = zip(
            measure(self.engine.model, assigned, 1.0, (), candidates), assigned, strict=True
        )
        return [(measured.statistics, group.token_count) for measured, (_, group) in pairs]
