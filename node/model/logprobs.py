"""A model that scores packed samples, on one device or sharded over the ranks with FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from node.model.adapters import Adapter, adapted_by
from node.model.conversions import tensors_of
from node.model.loading import DTYPES, empty_model, layers_of, training_precision
from node.model.lora import new_adapter
from node.model.prefill import Pack
from node.model.tensors import holds_int4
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
    #: The folder of the adapter to start from, in their place.
    first_adapter: Path | None = None


class LogprobModel(torch.nn.Module):
    """A causal model that gives each token's log-probability and entropy.

    With an `adapter`, only that learns, and others may use the `model` between its passes.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: ScoringSettings,
        adapter: Adapter | None = None,
        autocasts: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.adapter = adapter
        self._settings = settings
        self._autocasts = autocasts

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """Those that learn. They are fp32, whatever precision it computes in."""
        if self.adapter:
            return self.adapter.weights()
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    def forward(self, pack: Pack, instead: Adapter | None = None) -> torch.Tensor:
        """Score a pack, with its own adapter or with another `instead`.

        FSDP gathers the embeddings and the head only around this call.
        """
        in_bf16 = partial(torch.autocast, self.model.device.type, torch.bfloat16, self._autocasts)
        with adapted_by(self.model, instead or self.adapter):
            # The cache would keep a bf16 copy of the whole model, and only the head is used twice.
            with in_bf16(cache_enabled=False):
                prefill = pack.run(self.model)
            with in_bf16():
                return prefill.scores(self.model, self._settings.temperature)

    def scorer(self, instead: Adapter | None = None) -> Callable[[Pack], torch.Tensor]:
        """Gives only the log-probabilities."""
        return lambda pack: self(pack, instead)[0]

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Around a pass and its backward pass, which then runs each layer again, if it is to."""
        layers = layers_of(self.model) if self._settings.checkpoints_activations else []
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            with adapted_by(self.model, self.adapter):
                yield
        finally:
            for layer in layers:
                del layer.forward


def on_base(base: PreTrainedModel, lora: Lora, settings: ScoringSettings) -> LogprobModel:
    """A new adapter on a model that is loaded already, in whatever precision that has."""
    return LogprobModel(
        base, settings, new_adapter(base, lora, settings.seed, settings.first_adapter)
    )


def load_logprob_model(
    description: Path,
    weights: Path,
    settings: ScoringSettings,
    learns: bool,
    lora: Lora | None = None,
) -> LogprobModel:
    """With a model of its own, built as the run's `description` says from the tensors in `weights`.

    Unless it `learns` as a whole, that model is held in the precision in which it computes.
    """
    precision = training_precision(settings.precision, settings.device)
    is_alone = settings.ranks == 1
    device = settings.device if is_alone else torch.device("cpu")
    is_frozen = bool(lora) or not learns
    in_int4 = bool(lora) and holds_int4(weights)
    model = empty_model(description, precision if is_frozen else "fp32", device, in_int4)
    model.requires_grad_(not is_frozen)
    adapter = new_adapter(model, lora, settings.seed, settings.first_adapter) if lora else None
    scorer = LogprobModel(model, settings, adapter, autocasts=precision == "bf16" and is_alone)
    if is_alone:
        load_weights(model, weights, merges=True)
    else:
        _load_sharded(scorer, weights, settings, DTYPES[precision])
    return scorer


def _load_sharded(
    scorer: LogprobModel, weights: Path, settings: ScoringSettings, dtype: torch.dtype
) -> None:
    """One layer is whole at a time, so no rank ever holds the model."""
    model = scorer.model
    stored = set(tensors_of(model))
    for name, pair in scorer.adapter.pairs.items() if scorer.adapter else ():
        model.get_submodule(name).adapter = pair  # So that it is sharded with its layer.
    mesh = init_device_mesh(settings.device.type, (settings.ranks,))
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    waiting = {id(each): name for name, each in tensors_of(model).items()}
    parts = [(m, {waiting.pop(id(t)) for t in tensors_of(m).values()}) for m in layers_of(model)]
    # FSDP shards only floating-point numbers, so each rank has all of the packed ones.
    packed = {each for each in model.parameters() if not each.is_floating_point()}
    for module, names in [*parts, (scorer, set(waiting.values()))]:
        load_weights(model, weights, names & stored, merges=True)
        for each in packed.intersection(module.parameters()):
            each.data = each.to(settings.device)
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=packed)
