"""What one process takes of its device to train a model, and to generate and check on it too.

Its jobs take turns, and a cache gives way to the others. So only the largest of them counts.
"""

from pathlib import Path

import torch

from node.model.memory.needs import PROCESS_MEMORY, Needs
from node.model.memory.training import LearnerFootprint, TrainingLoad
from node.protocol.run import Precision

# A GPU is not kept busy by a smaller pass.
_SMALLEST_PASS = 2048


class DeviceEstimate:
    """For the model in `folder`, which need have no weights. Unless it `serves`, it only trains."""

    def __init__(
        self,
        folder: Path,
        load: TrainingLoad,
        precision: Precision,
        device: torch.device,
        serves: bool = True,
    ) -> None:
        self._load = load
        self._serves = serves
        self.learner = LearnerFootprint(folder, load, precision, device)
        longest = load.prompt_tokens + load.answer_tokens
        self.needs = Needs.of(
            folder, precision, device, longest, self.learner.adapter, load.in_int4
        )

    def parts(self, samples: int = 1, ranks: int = 1, pass_tokens: int = 0) -> dict[str, int]:
        """The bytes for each purpose, if it generates this many samples at a time.

        By default its passes are as small as they are ever made to fit.
        """
        load, needs = self._load, self.needs
        peak = self.learner.peak(ranks, pass_tokens or min(load.micro_batch_tokens, _SMALLEST_PASS))
        if load.lora:
            adapter = peak.state + (needs.adapter if self._serves else 0)
            parts = {"the adapter, its gradients and its moments": adapter}
            parts["the base model"] = peak.reference
        else:
            parts = {"weights, gradients and moments": peak.state, "the reference": peak.reference}
            parts["the copy that generates and checks"] = needs.model if self._serves else 0
        training = peak.activations + peak.copies
        if self._serves:
            prompts = -(-samples // load.group_size)
            decoding = needs.decoding(samples, shared=(samples - prompts) * load.prompt_tokens)
            parts["activations or the cache"] = max(training, decoding, needs.whole - needs.model)
        else:
            parts["activations"] = training
        parts["libraries"] = PROCESS_MEMORY
        return {purpose: size for purpose, size in parts.items() if size}

    def total(self, samples: int = 1, ranks: int = 1, pass_tokens: int = 0) -> int:
        return sum(self.parts(samples, ranks, pass_tokens).values())

    def pass_tokens(self, memory: int, ranks: int = 1) -> int:
        """`micro_batch_tokens`, halved until a pass fits. The update does not depend on it."""
        tokens = self._load.micro_batch_tokens
        while tokens > _SMALLEST_PASS and self.total(1, ranks, tokens) > memory:
            tokens = max(_SMALLEST_PASS, tokens // 2)
        return tokens
