"""The weights and their optimizer. Every rank has one of these, and gets the same calls."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import torch
from torch.distributed.tensor import DTensor

from node.compute.policy import LoadedPolicy
from node.engines.threads import leave_busy_cores_alone
from node.errors import UserError
from node.model.devices import allows_threads
from node.model.loading import build_model, is_out_of_memory, knows_attention
from node.model.logprobs import LogprobModel, load_logprob_model, on_base
from node.model.loss import Logprobs, compute_advantages, token_terms
from node.model.loss_scaling import LossScaling
from node.model.memory.training import LearnerFootprint
from node.model.precision import choose_precision
from node.model.prefill import Pack
from node.proof.rollouts import Group
from node.protocol.run import Sampling
from trainer.config import Config
from trainer.learner import saved_state, wreckage
from trainer.learner.errors import OutOfMemory
from trainer.learner.ranks import Ranks
from trainer.learner.schedule import learning_rate
from trainer.learner.settings import loss_settings, scoring_settings, training_load
from trainer.learner.share import Judged, Share, share_of
from trainer.learner.writing import write_when_possible
from trainer.model.adapter_files import write_adapted
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import write_policy
from trainer.model.starting_model import StartingModel

T = TypeVar("T")

log = logging.getLogger(__name__)


class Learner:
    """A model in training, with its optimizer.

    `description` holds the files that go with every policy; see `StartingModel.describe`.
    `sampling` is the run's. Only a loss that goes by the limit on lengths needs it.
    `weights` are those that learn, which with `lora_spec` are the adapter's alone.
    `host` has the process's other jobs. They share a LoRA run's base, and their caches give way.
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
        self._loss = loss_settings(config.training)
        self._precision = choose_precision(config.precision, config.model)
        self._temperature = config.sampling.temperature
        self._description = description
        self._ranks = ranks = ranks or Ranks()
        self._lora_spec = lora_spec
        self._policy, self._reference = _models(config, description, ranks, lora_spec, host)
        self._host = host
        self._working_memory = _working_memory(host, config, description, ranks) if host else 0
        self._scaling = LossScaling(self._policy.model.dtype)
        # A limit of 0 gives each sequence a pass of its own.
        packs = knows_attention(self._policy.model)
        self._limit = self._usual_limit = self._rules.micro_batch_tokens if packs else 0
        #: The tokens of the latest pass.
        self._pass_size = 0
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
        advantages = compute_advantages(
            [group.rewards for group in batch], self._rules.reward_scale
        )
        judged = list(zip(batch, advantages, strict=True))
        parts = [judged[start :: self._rules.updates] for start in range(self._rules.updates)]
        # The old policy is the one before this step. For the first part that is the current one.
        try:
            old = [self._in_smaller_passes(partial(self._old_logprobs, p)) for p in parts[1:]]
            results = [self._update(*pair) for pair in zip(parts, [None, *old], strict=True)]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._optimizer.zero_grad()
            is_whole = not self._has_changed and self._ranks.count == 1
            raise (OutOfMemory if is_whole else UserError)(
                "the learner has run out of memory; close what else uses the device, and start "
                "again to resume, or see docs/models-and-hardware.md for settings that take less"
            ) from error
        self._limit = min(self._usual_limit, 2 * self._limit + 1)  # The memory may be back.
        made = [each for each in results if each]
        names = dict.fromkeys(name for each in made for name in each)
        metrics = {name: fmean(each[name] for each in made if name in each) for name in names}
        seconds = time.perf_counter() - started - self._waited
        return metrics | {"skipped": len(results) - len(made), "compute_seconds": seconds}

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

    def _in_smaller_passes(self, work: Callable[[], T]) -> T:
        """Repeats work that runs out of memory. A rank cannot, as the others wait in its pass."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self._ranks.count > 1:
                    raise
                has_more_room = self._make_room(math.inf)
                if not has_more_room and not 0 < self._pass_size <= self._limit:
                    raise  # The pass has only one sequence.
            self._optimizer.zero_grad()
            if not has_more_room:
                self._limit = self._pass_size // 2
                log.warning("out of memory, so trying again with passes of %d tokens", self._limit)

    def _make_room(self, needed: float) -> bool:
        return bool(self._host and self._host.make_room(needed))

    def _passes(self, share: Share) -> Iterator[Pack]:
        for each in share.packs:
            leave_busy_cores_alone()
            self._pass_size = each.size
            yield each

    @torch.no_grad()
    def _old_logprobs(self, groups: Sequence[Judged]) -> dict[int, torch.Tensor]:
        """By the number of the sample in this rank's share."""
        found: dict[int, torch.Tensor] = {}
        for each in self._passes(self._share(groups)):
            found.update(zip(each.numbers, self._policy(each)[0].split(each.lengths), strict=True))
        return found

    def _accumulate(
        self, groups: Sequence[Judged], old: dict[int, torch.Tensor] | None
    ) -> tuple[torch.Tensor, float, wreckage.Probe]:
        """Gives the weights their gradients. Returns the sums of the metrics, and their weight."""
        share = self._share(groups)
        while True:
            scale = self._scaling.scale_for(share.weights)
            totals = torch.zeros(7, device=self._ranks.device)
            for index, each in enumerate(self._passes(share)):
                sums, new = self._backward(each, share, old, scale)
                totals += sums
                if not index:
                    probe = wreckage.Probe(each, share.samples, new, self._limit)
            if self._scaling.unscale(self.weights.values(), scale):
                return totals, share.total, probe
            self._optimizer.zero_grad()

    def _backward(
        self, pack: Pack, share: Share, old: dict[int, torch.Tensor] | None, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One pass. Returns its sums of the metrics, and its log-probabilities."""
        device = self._ranks.device
        with torch.no_grad():
            reference = self._reference(pack)[0] if self._reference else None
        with self._policy.learning():
            new, entropy = self._policy(pack)
            logs = Logprobs(
                new=new,
                old=torch.cat([old[n] for n in pack.numbers]) if old else new.detach(),
                reference=new.detach() if reference is None else reference,
                sampler=torch.cat([share.sampler[n] for n in pack.numbers]).to(device),
                lengths=pack.lengths,
            )
            advantage = pack.spread(share.advantages, torch.float32, device)
            terms = token_terms(logs, entropy, advantage, self._loss)
            weights = pack.spread(share.weights, torch.float32, device)
            # FSDP averages the gradients over the ranks, and the weights have done that already.
            ((terms.loss * weights).sum() * self._ranks.count * scale).backward()
        metrics = torch.stack((terms.loss, terms.kl, entropy, terms.clipped)).detach()
        gaps = (logs.old - logs.sampler).abs()
        counts = torch.stack((gaps.nansum(), (~gaps.isnan()).sum(), (weights > 0).sum()))
        return torch.cat(((metrics * weights).sum(1), counts)), new.detach()

    def _update(
        self, groups: Sequence[Judged], old: dict[int, torch.Tensor] | None
    ) -> dict[str, float]:
        """Empty if the update was not finite, and so was not made."""
        rules = self._rules
        ranks = self._ranks
        totals, weight, probe = self._in_smaller_passes(partial(self._accumulate, groups, old))
        loss, *means, gap, known, tokens = ranks.total(totals).tolist()
        kl, mean_entropy, clipped = (each / (weight or 1) for each in means)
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
            "advantage": fmean(abs(each) for _, advantages in groups for each in advantages),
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

    def _share(self, groups: Sequence[Judged]) -> Share:
        return share_of(groups, self._ranks, self._rules, self._sampling, self._limit)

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
) -> tuple[LogprobModel, Callable[[Pack], torch.Tensor] | None]:
    """The policy, and the reference if the loss has a use for one."""
    settings = scoring_settings(config, ranks)
    is_wanted = config.training.kl_coefficient > 0
    if not lora_spec:
        starting = StartingModel(config.model, config.seed)
        load = partial(load_logprob_model, description, starting.folder, settings)
        return load(learns=True), load(learns=False) if is_wanted else None
    folder, lora = lora_spec.published, lora_spec.lora
    if ranks.count > 1:
        policy = load_logprob_model(description, folder, settings, learns=True, lora=lora)
    elif host:
        policy = on_base(host.share_base(folder), lora, settings)
    else:
        policy = on_base(build_model(folder, settings.precision, ranks.device), lora, settings)
    return policy, partial(policy, is_adapted=False) if is_wanted else None


def _working_memory(host: LoadedPolicy, config: Config, description: Path, ranks: Ranks) -> int:
    """What a step takes beyond what is held between steps."""
    recipe = host.recipe
    load = training_load(config, recipe.longest_prompt, recipe.sampling.max_tokens)
    return LearnerFootprint(description, load, recipe.precision, ranks.device).peak(1).passing
