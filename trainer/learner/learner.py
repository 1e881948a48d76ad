"""The weights and their optimizer. Every rank has one of these, and gets the same calls."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import torch
from torch.distributed.tensor import DTensor

from node.engines.model import knows_attention
from node.engines.prefill import Pack, Sample, pack
from node.proof.rollouts import Group
from trainer.config import Config
from trainer.learner import grpo, saved_state
from trainer.learner.logprobs import LogprobModel
from trainer.learner.policy_files import write_policy
from trainer.learner.precision import choose_precision
from trainer.learner.ranks import Ranks
from trainer.learner.starting_model import StartingModel

_FILLER: Sample = ((0,), (0,))


@dataclass(frozen=True)
class _Share:
    """This rank's part of one update: its packs, and each sample's advantage and weight."""

    packs: list[Pack]
    advantages: list[float]
    weights: list[float]


class Learner:
    """`description` holds the files that go with every policy; see `StartingModel.describe`."""

    def __init__(self, config: Config, description: Path, ranks: Ranks | None = None) -> None:
        self._rules = config.training
        self._description = description
        self._ranks = ranks = ranks or Ranks()
        starting, precision = (
            StartingModel(config.model, config.seed),
            choose_precision(config.precision),
        )
        making = (description, starting.folder, config, precision, ranks)
        self._policy = LogprobModel(*making, learns=True)
        self._reference = (
            LogprobModel(*making, learns=False) if self._rules.kl_coefficient else None
        )
        self.weights = dict(self._policy.model.named_parameters())
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), betas=(0.9, 0.99), weight_decay=0.0, fused=True
        )
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._waited = 0.0

    def train(self, batch: Sequence[Group]) -> dict[str, float]:
        """One step: an optimizer update for each equal part of the batch. Returns their means."""
        started, self._waited = time.perf_counter(), 0.0
        parts = [batch[start :: self._rules.updates] for start in range(self._rules.updates)]
        # The old policy is the one before this step. For the first part that is the current one.
        with torch.no_grad():
            old = [[self._policy(each)[0] for each in self._share(p).packs] for p in parts[1:]]
        results = [self._update(*pair) for pair in zip(parts, [None, *old], strict=True)]
        made = [each for each in results if each]
        figures = {name: fmean(each[name] for each in made) for name in (made or [{}])[0]}
        seconds = time.perf_counter() - started - self._waited
        return figures | {"skipped": len(results) - len(made), "compute_seconds": seconds}

    def publish(self, folder: Path) -> None:
        """Begin to write the policy, beside whatever comes next. Weights wait for it to end.

        Either `folder` appears, or a file beside it with the suffix `.failed` and the cause.
        """
        self.flush()
        self._writing = self._writer.submit(self._write, folder)

    def flush(self) -> None:
        if self._writing:
            self._writing.result()

    def save(self, folder: Path) -> None:
        saved_state.save_state(self.weights, self._optimizer, folder)

    def restore(self, folder: Path) -> None:
        saved_state.load_state(self.weights, self._optimizer, folder)

    def _update(self, groups: Sequence[Group], old: list[torch.Tensor] | None) -> dict[str, float]:
        """Empty if the update was not finite, and so was not made."""
        rules, ranks, share = self._rules, self._ranks, self._share(groups)
        totals = torch.zeros(4, device=ranks.device)
        for index, each in enumerate(share.packs):
            with torch.no_grad():
                reference = self._reference(each)[0] if self._reference else None
            new, entropy = self._policy(each)
            terms = grpo.token_terms(
                new,
                old[index] if old else new.detach(),
                new.detach() if reference is None else reference,
                entropy,
                each.spread(share.advantages, torch.float32, ranks.device),
                rules,
            )
            weights = each.spread(share.weights, torch.float32, ranks.device)
            # FSDP averages the gradients over the ranks, and the weights have done that already.
            ((terms.loss * weights).sum() * ranks.count).backward()
            figures = torch.stack((terms.loss, terms.kl, entropy, terms.clipped)).detach()
            totals += (figures * weights).sum(1)

        loss, kl, mean_entropy, clipped = ranks.total(totals).tolist()
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), rules.max_grad_norm)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if not (norm + loss).isfinite():
            self._optimizer.zero_grad()
            return {}
        number = saved_state.count_updates(self._optimizer) + 1
        rate = rules.learning_rate * min(1.0, number / max(1, rules.warmup_steps))
        self._optimizer.param_groups[0]["lr"] = rate
        before = time.perf_counter()
        self.flush()
        self._waited += time.perf_counter() - before
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {
            "loss": loss,
            **({"kl": kl} if self._reference else {}),
            "entropy": mean_entropy,
            "grad_norm": norm.item(),
            "clip_ratio": clipped,
            "advantage": fmean(abs(a) for group in groups for a in grpo.advantages(group.rewards)),
            "learning_rate": rate,
        }

    def _share(self, groups: Sequence[Group]) -> _Share:
        ranks = self._ranks
        # A limit of 0 gives each sequence a pass of its own.
        limit = self._rules.micro_batch_tokens * knows_attention(self._policy.model)
        samples = [(group.prompt, each.tokens) for group in groups for each in group.completions]
        advantages = [each for group in groups for each in grpo.advantages(group.rewards)]
        # The paper averages over the tokens of each sample, and then over samples.
        weights = [1 / (len(completion) * len(samples)) for _, completion in samples]
        # Each rank takes a stretch of about as many tokens, which keeps most groups together.
        ends = list(accumulate(len(prompt) + len(completion) for prompt, completion in samples))
        own = [n for n, end in enumerate(ends) if (end - 1) * ranks.count // ends[-1] == ranks.own]
        packs = list(pack([samples[n] for n in own], limit))
        # Every pass is a collective, so a rank with fewer packs adds some of no weight.
        (filler,) = pack([_FILLER], limit)
        filler.numbers = [len(own)]
        packs += [filler] * (ranks.most(len(packs)) - len(packs))
        return _Share(packs, [*(advantages[n] for n in own), 0], [*(weights[n] for n in own), 0])

    def _write(self, folder: Path) -> None:
        def read(name: str) -> torch.Tensor:
            return self._ranks.gather(self.weights[name])

        if self._ranks.own:
            for name in self.weights:
                read(name)
            return
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        try:
            write_policy(shapes, read, self._description, folder)
        except (OSError, FloatingPointError, RuntimeError) as error:
            folder.with_suffix(".failed").write_text(str(error))
            raise
