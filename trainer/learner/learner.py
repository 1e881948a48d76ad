"""The weights and their optimizer. Every rank has one of these, and gets the same calls."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import torch
from torch.distributed.tensor import DTensor

from node.model.loading import knows_attention
from node.model.logprobs import LogprobModel
from node.model.loss import Logprobs, compute_advantages, token_terms, token_weights
from node.model.memory.footprint import enough_tokens
from node.model.prefill import Pack, Sample, pack, samples_of
from node.proof.logprobs import unpack_logprobs
from node.proof.rollouts import Group
from node.protocol.run import Sampling
from trainer.config import Config
from trainer.learner import saved_state, wreckage
from trainer.learner.ranks import Ranks
from trainer.learner.schedule import learning_rate
from trainer.learner.settings import loss_settings, scoring_settings
from trainer.learner.writing import write_when_possible
from trainer.model.adapter_files import write_adapted
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import write_policy
from trainer.model.precision import choose_precision
from trainer.model.starting_model import StartingModel

_FILLER = Sample((0,), (0,))


@dataclass(frozen=True)
class _Share:
    """This rank's part of one update: its packs, and what goes with each sample.

    `total` is the sum of the weights of every rank's tokens.
    """

    packs: list[Pack]
    samples: list[Sample]
    advantages: list[float]
    weights: list[float]
    sampler: list[torch.Tensor]
    total: float


#: A group, and the advantage of each of its samples.
_Judged = tuple[Group, list[float]]


class Learner:
    """A model in training, with its optimizer.

    `description` holds the files that go with every policy; see `StartingModel.describe`.
    `sampling` is the run's. Only a loss that goes by the limit on lengths needs it.
    `weights` are those that learn, which with `lora_spec` are the adapter's alone.
    """

    def __init__(
        self,
        config: Config,
        description: Path,
        ranks: Ranks | None = None,
        sampling: Sampling | None = None,
        lora_spec: LoraSpec | None = None,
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
        self._policy, self._reference = _models(config, description, ranks, lora_spec)
        # A limit of 0 gives each sequence a pass of its own.
        self._limit = self._rules.micro_batch_tokens if knows_attention(self._policy.model) else 0
        parameters = self._policy.model.named_parameters()
        self.weights = {name: each for name, each in parameters if each.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), betas=self._rules.betas, weight_decay=0.0, fused=True
        )
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._waited = 0.0

    def train(self, batch: Sequence[Group]) -> dict[str, float]:
        """One step: an optimizer update for each equal part of the batch. Returns their means.

        After it has raised `Wrecked`, this learner is of no more use.
        """
        started = time.perf_counter()
        self._waited = 0.0
        advantages = compute_advantages(
            [group.rewards for group in batch], self._rules.reward_scale
        )
        judged = list(zip(batch, advantages, strict=True))
        parts = [judged[start :: self._rules.updates] for start in range(self._rules.updates)]
        # The old policy is the one before this step. For the first part that is the current one.
        with torch.no_grad():
            old = [[self._policy(each)[0] for each in self._share(p).packs] for p in parts[1:]]
        results = [self._update(*pair) for pair in zip(parts, [None, *old], strict=True)]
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
        self._writing = self._writer.submit(
            write_when_possible, self.weights, self._ranks, self._write_files, folder
        )

    def flush(self) -> None:
        if self._writing:
            self._writing.result()

    def save(self, folder: Path) -> None:
        self._check()
        saved_state.save_state(self.weights, self._optimizer, folder)

    def restore(self, folder: Path) -> None:
        saved_state.load_state(self.weights, self._optimizer, folder)

    def _update(
        self, groups: Sequence[_Judged], old: list[torch.Tensor] | None
    ) -> dict[str, float]:
        """Empty if the update was not finite, and so was not made."""
        rules, ranks, share = self._rules, self._ranks, self._share(groups)
        totals = torch.zeros(7, device=ranks.device)
        for index, each in enumerate(share.packs):
            with torch.no_grad():
                reference = self._reference(each)[0] if self._reference else None
            new, entropy = self._policy(each)
            if not index:
                probe = wreckage.Probe(each, share.samples, new, self._limit)
            logs = Logprobs(
                new=new,
                old=old[index] if old else new.detach(),
                reference=new.detach() if reference is None else reference,
                sampler=torch.cat([share.sampler[n] for n in each.numbers]).to(ranks.device),
                lengths=each.lengths,
            )
            advantage = each.spread(share.advantages, torch.float32, ranks.device)
            terms = token_terms(logs, entropy, advantage, self._loss)
            weights = each.spread(share.weights, torch.float32, ranks.device)
            # FSDP averages the gradients over the ranks, and the weights have done that already.
            ((terms.loss * weights).sum() * ranks.count).backward()
            metrics = torch.stack((terms.loss, terms.kl, entropy, terms.clipped)).detach()
            gaps = (logs.old - logs.sampler).abs()
            counts = torch.stack((gaps.nansum(), (~gaps.isnan()).sum(), (weights > 0).sum()))
            totals += torch.cat(((metrics * weights).sum(1), counts))

        loss, *means, gap, known, tokens = ranks.total(totals).tolist()
        kl, mean_entropy, clipped = (each / (share.total or 1) for each in means)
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

    def _share(self, groups: Sequence[_Judged]) -> _Share:
        ranks, rules, sampling = self._ranks, self._rules, self._sampling
        samples = samples_of(group for group, _ in groups)
        advantages = [each for _, of_group in groups for each in of_group]
        sampler = [each for group, _ in groups for each in _sampler_logprobs(group)]
        lengths = [
            0
            if sampling and rules.mask_truncated and each.is_cut_off(sampling)
            else len(each.tokens)
            for group, _ in groups
            for each in group.completions
        ]
        weights = token_weights(lengths, sampling.max_tokens if sampling else 0, rules.loss)
        # Each rank takes a stretch of about as many tokens, which keeps most groups together.
        kept = [number for number, length in enumerate(lengths) if length]
        ends = list(accumulate(samples[n].length for n in kept))
        stretches = zip(kept, ends, strict=True)
        own = [n for n, end in stretches if (end - 1) * ranks.count // ends[-1] == ranks.own]
        packs = list(pack([samples[n] for n in own], self._limit, enough_tokens(ranks.device)))
        # Every pass is a collective, so a rank with fewer packs adds some of no weight.
        (filler,) = pack([_FILLER], self._limit)
        filler.numbers = [len(own)]
        packs += [filler] * (max(1, ranks.most(len(packs))) - len(packs))
        return _Share(
            packs,
            [*(samples[n] for n in own), _FILLER],
            [*(advantages[n] for n in own), 0],
            [*(weights[n] for n in own), 0],
            [*(sampler[n] for n in own), torch.tensor([torch.nan])],
            sum(weight * length for weight, length in zip(weights, lengths, strict=True)),
        )

    def _write_files(self, read: Callable[[str], torch.Tensor], folder: Path) -> None:
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        if self._lora_spec:
            write_adapted(shapes, read, self._lora_spec, folder)
        else:
            write_policy(shapes, read, self._description, folder)


def _models(
    config: Config, description: Path, ranks: Ranks, lora_spec: LoraSpec | None
) -> tuple[LogprobModel, Callable[[Pack], torch.Tensor] | None]:
    """The policy, and the reference if the loss has a use for one."""
    settings = scoring_settings(config, ranks)
    is_wanted = config.training.kl_coefficient > 0
    if lora_spec:
        policy = LogprobModel(
            description, lora_spec.base, settings, learns=True, lora=lora_spec.lora
        )
        return policy, policy.without_adapters if is_wanted else None
    starting = StartingModel(config.model, config.seed)
    build = partial(LogprobModel, description, starting.folder, settings)
    return build(learns=True), build(learns=False) if is_wanted else None


def _sampler_logprobs(group: Group) -> Sequence[torch.Tensor]:
    if group.logprobs:
        whole = torch.from_numpy(unpack_logprobs(group.logprobs))
    else:
        whole = torch.full((group.token_count,), torch.nan)
    return torch.split(whole, [len(each.tokens) for each in group.completions])
