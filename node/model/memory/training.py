"""What a rank takes of its device at the peak of a step, worked out from the model's shapes.

`benchmarks/trainer_memory.py` holds this against the peaks of real steps.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from node.model.loading import DTYPES, empty_model, knows_attention, layers_of, training_precision
from node.model.lora import LoraSettings, plan_lora
from node.model.memory.footprint import Footprint, enough_tokens
from node.model.prefix_tree import TREE_TOKENS
from node.protocol.run import Precision

# A weight, its gradient and Adam's two moments, all in fp32.
_STATE_BYTES = 16
#: An adapter has those, and is also held as the policy that other jobs run.
ADAPTER_BYTES = _STATE_BYTES + 4
# What a layer keeps for the backward pass, and what that pass then adds to it, as shares of what
# the layer computes.
_SAVED, _BACKWARD = 1.3, 0.6
# The same for a layer with adapters, which keeps nothing for the gradients of its own weights.
_LORA_SAVED, _LORA_BACKWARD = 1.05, 0.25
# A slice of logits and its gradient, as a share of what that slice alone takes.
_LORA_LOGITS = 1.25
_META = torch.device("meta")


@dataclass(frozen=True)
class TrainingLoad:
    """The settings of a run that bear on its learner's memory."""

    groups_per_step: int
    updates_per_step: int
    group_size: int
    #: The longest prompt and completion.
    prompt_tokens: int
    answer_tokens: int
    micro_batch_tokens: int
    checkpoints_activations: bool
    has_kl_term: bool
    lora: LoraSettings | None
    in_int4: bool = False


@dataclass(frozen=True)
class Peak:
    """The bytes that one rank holds at the peak of a step."""

    #: Of the weights that learn.
    state: int
    #: In a LoRA run, this is the base.
    reference: int
    #: Weights and gradients that are gathered from the ranks, or cast, while they are in use.
    copies: int
    activations: int

    @property
    def total(self) -> int:
        return self.state + self.reference + self.copies + self.activations

    @property
    def passing(self) -> int:
        """At most what a step adds. Of the state, the first step makes all but the weights."""
        return self.state * 3 // 4 + self.copies + self.activations


class LearnerFootprint:
    """Estimates the memory that training the model in `folder` takes."""

    def __init__(
        self,
        folder: Path,
        load: TrainingLoad,
        precision: Precision,
        device: torch.device,
    ) -> None:
        self._load = load
        # Alone, an adapter learns in the run's precision. Over several ranks it does not.
        own = training_precision(precision, device)
        outline = empty_model(folder, precision if load.lora else own, _META, load.in_int4)
        self._footprint = Footprint.of(outline, device)
        self._enough = enough_tokens(device)
        self._packs = knows_attention(outline)
        self._size = outline.dtype.itemsize
        self._widening = DTYPES[own].itemsize // self._size
        layers = layers_of(outline)
        self._layers = len(layers)
        self._parameters = outline.num_parameters()
        #: The adapter's parameters, if there is one.
        self.adapter = plan_lora(load.lora, outline).parameters if load.lora else 0
        in_layers = {each for layer in layers for each in layer.parameters()}
        self._ends = self._parameters - sum(each.numel() for each in in_layers)
        self._packed = sum(each.nbytes for each in in_layers if not each.is_floating_point())

    def peak(self, ranks: int, pass_tokens: int | None = None) -> Peak:
        """With passes of at most `pass_tokens`, which by default is `micro_batch_tokens`."""
        widening = self._widening if ranks > 1 else 1
        has_frozen_copy = self.adapter or self._load.has_kl_term
        sharded = self._footprint.weights - self._packed if has_frozen_copy else 0
        tokens = self._pack_tokens(ranks, pass_tokens or self._load.micro_batch_tokens)
        activations = self._activations(ranks, tokens)
        return Peak(
            state=(self.adapter or self._parameters) * _STATE_BYTES // ranks,
            reference=sharded * widening // ranks + self._packed,
            copies=self._copies(ranks, activations) * widening,
            activations=activations * widening,
        )

    def _copies(self, ranks: int, activations: int) -> int:
        size = self._size
        layer, head = self._footprint.layer // size, self._footprint.end // size
        if self.adapter:
            # Only FSDP copies anything: the embedding, the head, two layers, and one on its way.
            return (self._ends + 3 * layer) * size if ranks > 1 else 0
        if ranks > 1:
            # FSDP gathers the embedding and the head for a whole pass, and two layers at a time.
            # It has each one's gradient whole, and once more in fp32, before it scatters it.
            ends = self._ends * size * (2 if self._load.has_kl_term else 1)
            during = 2 * head * size + layer * (4 * size + 4)
            # The turn of the embedding and the head comes when the activations have gone.
            after = (self._ends + layer) * (2 * size + 4)
            return ends + max(during, after - activations)
        # The head's gradient is summed over the slices of logits before it joins the other's.
        cast_layers = 1 if self._load.checkpoints_activations else self._layers
        casts = layer * cast_layers if size == 2 else 0
        return 12 * head + 2 * casts

    def _activations(self, ranks: int, tokens: int) -> int:
        footprint = self._footprint
        checkpoints = self._load.checkpoints_activations
        if self.adapter:
            return self._lora_activations(tokens)
        # One rank computes under autocast, where the hidden states between layers stay in fp32.
        state = footprint.state * (4 // self._size if ranks == 1 else 1)
        states = tokens * state * (4 + self._layers if checkpoints else 4)
        # Our own attention makes its scores again in the backward pass.
        saved = tokens * footprint.layer_token if self._packs else footprint.working(tokens)
        earlier = 0 if checkpoints else _SAVED * saved * (self._layers - 1)
        last = (_SAVED + _BACKWARD) * footprint.working(tokens)
        logits = (1 + _BACKWARD) * footprint.logits
        return int(footprint.waiting(tokens) + states + earlier + last + logits)

    def _lora_activations(self, tokens: int) -> int:
        """The logits have gone by the time that the backward pass comes to a layer."""
        footprint, checkpoints = self._footprint, self._load.checkpoints_activations
        layer = tokens * footprint.layer_token if self._packs else footprint.working(tokens)
        states = tokens * footprint.state
        kept = self._layers * (states if checkpoints else _LORA_SAVED * layer)
        in_a_layer = (_LORA_SAVED + _LORA_BACKWARD if checkpoints else _LORA_BACKWARD) * layer
        in_the_head = _LORA_LOGITS * footprint.logits_of(tokens) + 4 * states
        return int(kept + 2 * states + max(in_a_layer + footprint.expanded, in_the_head))

    def _pack_tokens(self, ranks: int, limit: int) -> int:
        """Of the largest pass. A small batch does not reach the limit."""
        load = self._load
        samples, prompt, answer = load.group_size, load.prompt_tokens, load.answer_tokens
        longest = prompt + answer
        if not self._packs:
            return longest
        tree = prompt + samples * answer
        group = tree if answer <= prompt and tree <= TREE_TOKENS else samples * longest
        share = math.ceil(load.groups_per_step / (load.updates_per_step * ranks)) * group
        largest = max(self._enough, tree) if self._enough else share
        return max(longest, min(limit, share, largest))
