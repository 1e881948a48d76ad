"""A model that scores packed samples, on one device or sharded over the ranks with FSDP2."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from node.model.conversions import tensors_of
from node.model.loading import DTYPES, empty_model, layers_of, training_precision
from node.model.lora import Adapters
from node.model.prefill import Pack
from node.model.weights import load_weights
from node.protocol.run import Lora, Precision


@dataclass(frozen=True)
class ScoringSettings:
    """How a model is run in order to be trained."""

    precision: Precision
    temperature: float
    device: torch.device
    #: The processes over which it is sharded.
    ranks: int = 1
    checkpoints_activations: bool = True
    #: Of an adapter's first weights.
    seed: int = 0


class LogprobModel(torch.nn.Module):
    """A causal model that gives each token's log-probability and entropy.

    If it `learns`, its master weights are fp32, whatever precision it computes in.
    With `lora`, only the adapters learn, and the rest is held in that precision.
    It is built as the run's `description` says, and the folder `weights` gives only its tensors.
    """

    def __init__(
        self,
        description: Path,
        weights: Path,
        settings: ScoringSettings,
        learns: bool,
        lora: Lora | None = None,
    ) -> None:
        super().__init__()
        self._temperature = settings.temperature
        precision = training_precision(settings.precision, settings.device)
        self._autocast = precision == "bf16" and settings.ranks == 1
        device = settings.device if settings.ranks == 1 else torch.device("cpu")
        is_frozen = bool(lora) or not learns
        self.model = empty_model(description, precision if is_frozen else "fp32", device)
        self.model.requires_grad_(not is_frozen)
        stored = set(tensors_of(self.model))
        self.adapters = Adapters(self.model, lora, settings.seed) if lora else None
        layers = layers_of(self.model)
        if learns and settings.checkpoints_activations:
            for layer in layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if settings.ranks == 1:
            load_weights(self.model, weights, stored)
            return
        # One layer is whole at a time, so no rank ever holds the model.
        mesh = init_device_mesh(settings.device.type, (settings.ranks,))
        policy = MixedPrecisionPolicy(DTYPES[precision], torch.float32, cast_forward_inputs=False)
        waiting = {id(each): name for name, each in tensors_of(self.model).items()}
        parts = [(m, {waiting.pop(id(t)) for t in tensors_of(m).values()}) for m in layers]
        for module, names in [*parts, (self, set(waiting.values()))]:
            load_weights(self.model, weights, names & stored)
            fully_shard(module, mesh=mesh, mp_policy=policy)

    def forward(self, pack: Pack) -> torch.Tensor:
        """Score a pack. FSDP gathers the embeddings and the head only around this call."""
        in_bf16 = partial(torch.autocast, self.model.device.type, torch.bfloat16, self._autocast)
        # The cache would keep a bf16 copy of the whole model, and only the head is used twice.
        with in_bf16(cache_enabled=False):
            prefill = pack.run(self.model)
        with in_bf16():
            return prefill.scores(self.model, self._temperature)

    def without_adapters(self, pack: Pack) -> torch.Tensor:
        assert self.adapters
        with self.adapters.off():
            scores: torch.Tensor = self(pack)
        return scores
