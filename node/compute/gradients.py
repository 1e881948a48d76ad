"""From a gradient job to the gradient of its samples, on the base that the process has anyway."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from node.compute.backward import Backward, Packed, Scorer
from node.compute.policy import LoadedPolicy
from node.errors import UserError
from node.model.adapters import NO_ADAPTER, Adapter
from node.model.gradient import Gradient, Vector
from node.model.loading import is_out_of_memory
from node.model.logprobs import LogprobModel, ScoringSettings
from node.model.lora import stored_adapter
from node.model.memory.stream import stream_of
from node.model.memory.training import LearnerFootprint, TrainingLoad
from node.model.vectors import adapter_like, gradients_of
from node.protocol.gradients import GradientJob, WeightedSample
from node.runtime.child import ChildFailed

# The sizes of a pass that are tried. A GPU is not kept busy by a smaller one.
_PASS_TOKENS = (8192, 4096, 2048)
# In fp32: a weight, its gradient, and the weight that the step began with.
_BYTES_A_PARAMETER = 12


@dataclass
class _JobInHand:
    policy: LogprobModel
    backward: Backward
    old: Scorer | None
    total: Gradient | None = None


@dataclass(frozen=True)
class _Passes:
    """One way to run a job, and the bytes that it takes beside the base."""

    tokens: int
    checkpoints_activations: bool
    memory: int


class Gradients:
    """The part of a compute process that does gradient jobs: `begin`, `add` for a while, `take`.

    It raises `UserError` where this machine has too little memory, and is then still of use.
    """

    def __init__(self, policy: LoadedPolicy) -> None:
        self._host = policy
        self._job: _JobInHand | None = None
        self._footprints: dict[bool, LearnerFootprint] = {}

    def begin(
        self,
        folder: Path,
        job: GradientJob,
        weights: Vector | None,
        first_weights: Vector | None,
        reference: Vector | None = None,
    ) -> None:
        """`folder` is the job's policy, and the vectors are those that it names, if any."""
        self._job = None
        host, recipe = self._host, self._host.recipe
        model = host.model(folder)
        if stream_of(model):
            raise UserError("the model does not fit this device whole")
        passes = self._choose_passes(folder, model.device, job.checkpoints_activations)
        published = stored_adapter(folder, model, model.device)

        def adapter(values: Vector | None) -> Adapter:
            return published if values is None else adapter_like(published, values)

        settings = ScoringSettings(
            recipe.precision,
            recipe.sampling.temperature,
            model.device,
            checkpoints_activations=passes.checkpoints_activations,
        )
        policy = LogprobModel(model, settings, adapter(weights))
        at_the_start = NO_ADAPTER if reference is None else adapter(reference)
        scorer = policy.scorer(at_the_start) if job.loss.kl_coefficient else None
        backward = Backward(policy, scorer, job.loss, passes.tokens, host.make_room)
        old = policy.scorer(adapter(first_weights)) if job.update else None
        self._job = _JobInHand(policy, backward, old)

    def add(self, samples: Sequence[WeightedSample]) -> float:
        """Returns the seconds that it took."""
        started, job = time.perf_counter(), self._in_hand()
        packing = partial(Packed.of, samples, device=job.policy.model.device)
        try:
            sums = job.backward.accumulate(packing, job.old).sums
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._job = None
            raise UserError("this device has run out of memory") from error
        gradient = Gradient(gradients_of(job.policy.weights()), tuple(sums.tolist()))
        job.total = job.total + gradient if job.total else gradient
        return time.perf_counter() - started

    def take(self) -> Gradient:
        """The sum over all that was added. It ends the job."""
        total = self._in_hand().total
        self._job = None
        assert total
        return total

    def _in_hand(self) -> _JobInHand:
        if self._job is None:
            raise ChildFailed("the compute process has been restarted")
        return self._job

    def _choose_passes(self, folder: Path, device: torch.device, checkpoints: bool) -> _Passes:
        """The fastest that fit. The gradient does not depend on them.

        A cache gives way only if none fit beside it, since its samples must be prefilled again.
        """
        host = self._host
        ways = [
            _Passes(tokens, each, self._memory(folder, device, tokens, each))
            for each in dict.fromkeys((checkpoints, True))
            for tokens in _PASS_TOKENS
        ]
        least = ways[-1]
        host.make_room(least.memory)
        free = host.budget.free()
        if least.memory > free and host.budget.limit:
            lack = (least.memory - free) / 1e9
            raise UserError(f"a gradient needs {lack:.1f} GB more than --max-memory allows")
        return next((each for each in ways if each.memory <= free), least)

    def _memory(self, folder: Path, device: torch.device, tokens: int, checkpoints: bool) -> int:
        recipe = self._host.recipe
        if checkpoints not in self._footprints:
            load = TrainingLoad(
                groups_per_step=max(_PASS_TOKENS),  # Enough to fill any pass.
                updates_per_step=1,
                group_size=recipe.sampling.group_size,
                prompt_tokens=recipe.longest_prompt,
                answer_tokens=recipe.sampling.max_tokens,
                micro_batch_tokens=tokens,
                checkpoints_activations=checkpoints,
                has_kl_term=True,
                lora=recipe.lora or None,
                in_int4=bool(recipe.model.quantization),
            )
            self._footprints[checkpoints] = LearnerFootprint(folder, load, recipe.precision, device)
        activations = self._footprints[checkpoints].peak(1, tokens).activations
        return activations + recipe.trained_parameters * _BYTES_A_PARAMETER
