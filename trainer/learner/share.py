"""How the groups of one update are divided among the ranks, and packed into passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from node.model.loss import token_weights
from node.model.memory.footprint import enough_tokens
from node.model.prefill import Pack, Sample, pack, samples_of
from node.proof.logprobs import unpack_logprobs
from node.proof.rollouts import Group
from node.protocol.run import Sampling
from trainer.config import TrainingConfig
from trainer.learner.ranks import Ranks

_FILLER = Sample((0,), (0,))

#: A group, and the advantage of each of its samples.
Judged = tuple[Group, list[float]]


@dataclass(frozen=True)
class Share:
    """This rank's part of one update: its packs, and what goes with each sample.

    `total` is the sum of the weights of every rank's tokens.
    """

    packs: list[Pack]
    samples: list[Sample]
    advantages: list[float]
    weights: list[float]
    sampler: list[torch.Tensor]
    total: float


def share_of(
    groups: Sequence[Judged],
    ranks: Ranks,
    rules: TrainingConfig,
    sampling: Sampling | None,
    limit: int,
) -> Share:
    """With packs of at most `limit` tokens. A sample's number does not depend on that."""
    samples = samples_of(group for group, _ in groups)
    advantages = [each for _, of_group in groups for each in of_group]
    sampler = [each for group, _ in groups for each in _sampler_logprobs(group)]
    lengths = [
        0 if sampling and rules.mask_truncated and each.is_cut_off(sampling) else len(each.tokens)
        for group, _ in groups
        for each in group.completions
    ]
    weights = token_weights(lengths, sampling.max_tokens if sampling else 0, rules.loss)
    # Each rank takes a stretch of about as many tokens, which keeps most groups together.
    kept = [number for number, length in enumerate(lengths) if length]
    ends = list(accumulate(samples[n].length for n in kept))
    stretches = zip(kept, ends, strict=True)
    own = [n for n, end in stretches if (end - 1) * ranks.count // ends[-1] == ranks.own]
    packs = list(pack([samples[n] for n in own], limit, enough_tokens(ranks.device)))
    # Every pass is a collective, so a rank with fewer packs adds some of no weight.
    (filler,) = pack([_FILLER], limit)
    filler.numbers = [len(own)]
    packs += [filler] * (max(1, ranks.most(len(packs))) - len(packs))
    return Share(
        packs,
        [*(samples[n] for n in own), _FILLER],
        [*(advantages[n] for n in own), 0],
        [*(weights[n] for n in own), 0],
        [*(sampler[n] for n in own), torch.tensor([torch.nan])],
        sum(weight * length for weight, length in zip(weights, lengths, strict=True)),
    )


def _sampler_logprobs(group: Group) -> Sequence[torch.Tensor]:
    if group.logprobs:
        whole = torch.from_numpy(unpack_logprobs(group.logprobs))
    else:
        whole = torch.full((group.token_count,), torch.nan)
    return torch.split(whole, [len(each.tokens) for each in group.completions])
