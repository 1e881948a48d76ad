"""The weights and their optimizer. Every rank has one of these, and gets the same calls."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from node.compute.backward import Backward, Scorer, sequence_of
from node.compute.policy import LoadedPolicy
from node.errors import UserError
from node.model.adapters import NO_ADAPTER
from node.model.devices import allows_threads
from node.model.gradient import Gradient, Vector
from node.model.loading import build_model, is_out_of_memory
from node.model.logprobs import LogprobModel, load_logprob_model, on_base
from node.model.lora import stored_adapter
from node.model.memory.training import LearnerFootprint
from node.model.precision import choose_precision
from node.model.vectors import adapter_like, as_vector, give_gradients, gradients_of
from node.proof.rollouts import Group
from node.protocol.gradients import WeightedSample
from node.protocol.run import Sampling
from trainer.config import Config
from trainer.learner import saved_state, wreckage
from trainer.learner.errors import OutOfMemory
from trainer.learner.ranks import Ranks
from trainer.learner.schedule import learning_rate
from trainer.learner.settings import scoring_settings, training_load
from trainer.learner.share import share_of
from trainer.learner.updates import Update, loss_settings, mean_metrics, updates_of
from trainer.learner.writing import write_when_possible
from trainer.model.adapter_files import write_adapted
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import write_policy
from trainer.model.starting_model import StartingModel


class Learner:
    """A model in training, with its optimizer.

    `description` holds the files that go with every policy; see `StartingModel.describe`.
    `sampling` is the run's. Only a loss that goes by the limit on lengths needs it.
    `weights` are those that learn, which with `lora_spec` are the adapter's alone.
    `host` has the process's other jobs. They share a LoRA run's base, and their caches give way.

    It takes a step alone with `train`. Where friends train too, it does its part of each update
    with `add` and `take`, and is then given the whole gradient to `apply`.
    """

    def __init__(
        self,
        config: Config,
        description: Path,
        ranks: Ranks | None = None,
        sampling: Sampling | None = None,
        lora_spec: LoraSpec | None = None,
        host: LoadedPolicy | None = None,
    ) -> None:
        assert sampling or not (config.training.mask_truncated or config.training.loss == "dr_grpo")
        self._sampling = sampling
        self._steps = config.steps
        self._rules = config.training
        self._precision = choose_precision(config.precision, config.model)
        self._temperature = config.sampling.temperature
        self._description = description
        self._ranks = ranks = ranks or Ranks()
        self._lora_spec = lora_spec
        self._first_adapter = scoring_settings(config, ranks).first_adapter
        self._policy, self._reference = _models(config, description, ranks, lora_spec, host)
        self._host = host
        self._working_memory = _working_memory(host, config, description, ranks) if host else 0
        self._backward = Backward(
            self._policy,
            self._reference,
            loss_settings(config.training),
            self._rules.micro_batch_tokens,
            self._make_room,
            ranks.count,
        )
        #: What `add` has summed, and the weights that the step began with, once they have changed.
        self._sum: Gradient | None = None
        self._old: Scorer | None = None
        #: Whether the step in hand has begun to change the weights.
        self._has_changed = False
        self.weights = self._policy.weights()
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), betas=self._rules.betas, weight_decay=0.0, fused=True
        )
        self._writing: Future[None] | None = None
        self._waited = 0.0

    def train(self, batch: Sequence[Group]) -> dict[str, float]:
        """One step: an optimizer update for each equal part of the batch. Returns their means.

        After it has raised `Wrecked`, this learner is of no more use.
        """
        started = time.perf_counter()
        self._waited = 0.0
        self._has_changed = False
        self._make_room(self._working_memory)
        updates = updates_of(batch, self._rules, self._sampling)
        # The old policy is the one before this step. For the first update that is the current one.
        with self._explaining_lack_of_memory():
            old = [self._backward.in_smaller_passes(partial(self._scored, u)) for u in updates[1:]]
            results = [self._update(*pair) for pair in zip(updates, [None, *old], strict=True)]
        self._backward.try_larger_passes()
        seconds = time.perf_counter() - started - self._waited
        return mean_metrics(results) | {"compute_seconds": seconds}

    def add(self, samples: Sequence[WeightedSample], update: int) -> float:
        """Add these samples' gradient to the sum. Returns the seconds that it took."""
        started = time.perf_counter()
        self._has_changed = update > 0
        self._make_room(self._working_memory)
        with self._explaining_lack_of_memory():
            packing = partial(share_of, samples, self._ranks)
            sums = self._backward.accumulate(packing, self._old if update else None).sums
            gradient = Gradient(gradients_of(self.weights), tuple(self._ranks.total(sums).tolist()))
        self._sum = self._sum + gradient if self._sum else gradient
        return time.perf_counter() - started

    def take(self) -> Gradient:
        """The sum, which then begins anew."""
        total, self._sum = self._sum, None
        assert total
        return total

    def apply(self, update: Update, gradient: Gradient) -> dict[str, float]:
        """Make an update by the gradient of all its samples. It needs only the first few of those.

        Returns its metrics, or none if it was not finite, and so was not made.
        """
        self._has_changed = update.number > 0
        adapter = self._policy.adapter
        assert adapter

        def prepare() -> wreckage.Probe:
            if update.number == 0 and self._rules.updates > 1:
                self._old = self._policy.scorer(adapter_like(adapter, self.vector()))
            samples = [*map(sequence_of, update.samples)]
            probe = wreckage.Probe.measured(self._policy, samples, self._backward.limit)
            give_gradients(self.weights, gradient.values)
            return probe

        with self._explaining_lack_of_memory():
            if not self._optimizer.state:  # Its first step makes the moments.
                self._make_room(self._working_memory)
            metrics = self._step(update, gradient.sums, self._backward.in_smaller_passes(prepare))
        self._backward.try_larger_passes()
        return metrics

    def vector(self) -> Vector:
        """The weights that learn."""
        return as_vector(self.weights)

    def reference(self) -> Vector | None:
        """The KL term's adapter, if the run began with one."""
        if not (self._first_adapter and self._reference):
            return None
        cpu = torch.device("cpu")
        return as_vector(stored_adapter(self._first_adapter, self._policy.model, cpu).weights())

    def publish(self, folder: Path) -> None:
        """Begin to write the policy, beside whatever comes next. Weights wait for it to end.

        Either `folder` appears, or a file beside it with the suffix `.failed` and the cause. On a
        full disk it waits for room, and reports that to its parent.
        """
        self._until_written()
        writer = ThreadPoolExecutor(1)
        self._writing = writer.submit(
            write_when_possible, self.weights, self._ranks, self._write_files, folder
        )
        # A thread that has run torch keeps OpenMP threads of its own. While there are more of those
        # than cores, none spins, and a CPU decodes at half its speed.
        writer.shutdown(wait=False)
        if not allows_threads(self._ranks.device):
            self._until_written()

    def flush(self) -> None:
        if self._writing:
            self._writing.result()

    def save(self, folder: Path) -> None:
        self._check()
        saved_state.save_state(self.weights, self._optimizer, folder)

    def restore(self, folder: Path) -> None:
        saved_state.load_state(self.weights, self._optimizer, folder)

    @contextmanager
    def _explaining_lack_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._optimizer.zero_grad()
            is_whole = not self._has_changed and self._ranks.count == 1
            raise (OutOfMemory if is_whole else UserError)(
                "the learner has run out of memory; close what else uses the device, and start "
                "again to resume, or see docs/models-and-hardware.md for settings that take less"
            ) from error

    def _make_room(self, needed: float) -> bool:
        return bool(self._host and self._host.make_room(needed))

    @torch.no_grad()
    def _scored(self, update: Update) -> Scorer:
        """Scores this rank's share of an update now, and remembers that."""
        found: dict[int, torch.Tensor] = {}
        share = share_of(update.samples, self._ranks, self._backward.limit)
        for each in self._backward.passes(share):
            found.update(zip(each.numbers, self._policy(each)[0].split(each.lengths), strict=True))
        return lambda pack: torch.cat([found[number] for number in pack.numbers])

    def _update(self, update: Update, old: Scorer | None) -> dict[str, float]:
        backward = self._backward
        sums, share, logprobs = backward.accumulate(
            partial(share_of, update.samples, self._ranks), old
        )
        samples = [*map(sequence_of, share.samples)]
        probe = wreckage.Probe(share.packs[0], samples, logprobs, backward.limit)
        return self._step(update, self._ranks.total(sums).tolist(), probe)

    def _step(
        self, update: Update, sums: Sequence[float], probe: wreckage.Probe
    ) -> dict[str, float]:
        """By the gradients that the weights have. Empty if they were not finite."""
        rules = self._rules
        ranks = self._ranks
        loss, *means, gap, known, tokens = sums
        kl, mean_entropy, clipped = (each / (update.weight or 1) for each in means)
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), rules.max_grad_norm)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if not (norm + loss).isfinite():
            self._optimizer.zero_grad()
            return {}
        rate = learning_rate(rules, saved_state.count_updates(self._optimizer) + 1, self._steps)
        self._optimizer.param_groups[0]["lr"] = rate
        before = time.perf_counter()
        self._until_written()
        self._waited += time.perf_counter() - before
        size = wreckage.norm_of(self.weights.values(), ranks)
        self._has_changed = True
        self._decay(rate * rules.weight_decay)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._check()
        wreckage.check_growth(size, wreckage.norm_of(self.weights.values(), ranks))
        probe.check(self._policy, self._temperature, ranks)
        return {
            "loss": loss,
            **({"kl": kl} if self._reference else {}),
            "entropy": mean_entropy,
            "grad_norm": norm.item(),
            "clip_ratio": clipped,
            "advantage": update.advantage,
            "learning_rate": rate,
            "sampler_known": known / (tokens or 1),
            **({"sampler_gap": gap / known} if known else {}),
        }

    def _check(self) -> None:
        wreckage.check_weights(self.weights.values(), self._precision, self._ranks)
        wreckage.check_moments(self._optimizer, self._ranks)

    def _until_written(self) -> None:
        """A policy that could not be written is no reason to lose the weights."""
        if self._writing:
            wait([self._writing])

    @torch.no_grad()
    def _decay(self, share: float) -> None:
        """AdamW's, but not of biases and norms. A second group would change the saved state."""
        for weight in self.weights.values():
            if share and weight.ndim > 1:
                weight.mul_(1 - share)

    def _write_files(self, read: Callable[[str], torch.Tensor], folder: Path) -> None:
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        if self._lora_spec:
            write_adapted(shapes, read, self._lora_spec, folder)
        else:
            write_policy(shapes, read, self._description, folder)


def _models(
    config: Config,
    description: Path,
    ranks: Ranks,
    lora_spec: LoraSpec | None,
    host: LoadedPolicy | None,
) -> tuple[LogprobModel, Scorer | None]:
    """The policy, and the reference if the loss has a use for one."""
    settings = scoring_settings(config, ranks)
    is_wanted = config.training.kl_coefficient > 0
    if not lora_spec:
        starting = StartingModel(config.model, config.seed)
        load = partial(load_logprob_model, description, starting.folder, settings)
        return load(learns=True), load(learns=False).scorer() if is_wanted else None
    folder, lora = lora_spec.published, lora_spec.lora
    if ranks.count > 1:
        policy = load_logprob_model(description, folder, settings, learns=True, lora=lora)
    elif host:
        policy = on_base(host.share_base(folder), lora, settings)
    else:
        policy = on_base(build_model(folder, settings.precision, ranks.device), lora, settings)
    if not is_wanted:
        return policy, None
    first = settings.first_adapter
    reference = stored_adapter(first, policy.model, ranks.device) if first else NO_ADAPTER
    return policy, policy.scorer(reference)


def _working_memory(host: LoadedPolicy, config: Config, description: Path, ranks: Ranks) -> int:
    """What a step takes beyond what is held between steps."""
    recipe = host.recipe
    load = training_load(config, recipe.longest_prompt, recipe.sampling.max_tokens)
    return LearnerFootprint(description, load, recipe.precision, ranks.device).peak(1).passing
