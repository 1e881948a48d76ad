"""Whether an update has wrecked the weights. All ranks come to the same answer.

Too high a rate seldom makes a weight infinite, or even the next loss. It makes weights so large
that the model rules out nearly every token, or gives all the same chance. So their growth is
measured, and the model is tried on a little of what it has just been trained on.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch.distributed.tensor import DTensor

from node.model.prefill import Pack, Sample, pack
from node.protocol.run import Precision
from trainer.learner.errors import Wrecked
from trainer.learner.ranks import Ranks
from trainer.learner.updates import PROBED_SAMPLES

# The largest weight that is finite once it has been published in bf16 and loaded in the precision.
_LARGEST_IN_FP16, _LARGEST = 65280.0, torch.finfo(torch.bfloat16).max
_TOKENS = 32
# In nats a token, at a temperature of 1. GRPO's clipping aims at 0.2.
_MOST_FALL = 10.0
# Of the norm of all the weights that learn. By then, nothing is left of what they were.
_MOST_GROWTH = 10.0


class Probe:
    """The starts of a few samples of a pack, with their log-probabilities before the update."""

    def __init__(
        self, first: Pack, samples: Sequence[Sample], logprobs: torch.Tensor, limit: int
    ) -> None:
        starts = [_start_of(samples[number]) for number in first.numbers[:PROBED_SAMPLES]]
        self._pack = probed = next(pack(starts, limit))  # Every pass is a collective.
        before = logprobs.detach().split(first.lengths)
        self._before = torch.cat([before[n][: len(starts[n].completion)] for n in probed.numbers])

    @staticmethod
    @torch.no_grad()
    def measured(
        policy: Callable[[Pack], torch.Tensor], samples: Sequence[Sample], limit: int
    ) -> "Probe":
        """For samples that this process may not have scored."""
        starts = [*map(_start_of, samples[:PROBED_SAMPLES])]
        first = next(pack(starts, limit))
        return Probe(first, starts, policy(first)[0], limit)

    @torch.no_grad()
    def check(
        self, policy: Callable[[Pack], torch.Tensor], temperature: float, ranks: Ranks
    ) -> None:
        falls = (self._before - policy(self._pack)[0]) * min(1.0, temperature)
        total, count = ranks.total(torch.stack((falls.sum(), falls.new_tensor(len(falls)))))
        if not total.isfinite():
            raise Wrecked("the model's output is no longer finite")
        fall = float(total / count)
        if fall > _MOST_FALL:
            raise Wrecked(f"the log-probability of its own answers fell by {fall:.3g} a token")


def check_weights(weights: Iterable[torch.Tensor], precision: Precision, ranks: Ranks) -> None:
    if not _are_within(weights, _LARGEST_IN_FP16 if precision == "fp16" else _LARGEST, ranks):
        raise Wrecked(f"some are not finite in {precision}")


def check_growth(before: float, after: float) -> None:
    if not after <= _MOST_GROWTH * before:
        raise Wrecked(f"one update made them {after / before:.3g} times as large")


@torch.no_grad()
def norm_of(weights: Iterable[torch.Tensor], ranks: Ranks) -> float:
    norms = torch.stack([torch.linalg.vector_norm(_own_part(each)) for each in weights])
    return float(ranks.total(norms.square().sum()).sqrt())


def check_moments(optimizer: torch.optim.Optimizer, ranks: Ranks) -> None:
    moments = (each for state in optimizer.state.values() for each in state.values())
    if not _are_within(moments, torch.finfo(torch.float32).max, ranks):
        raise Wrecked("the optimizer's state is not finite")


@torch.no_grad()
def _are_within(tensors: Iterable[torch.Tensor], limit: float, ranks: Ranks) -> bool:
    ends = [end for each in map(_own_part, tensors) if each.numel() for end in torch.aminmax(each)]
    is_sound = not ends or bool((torch.stack(ends).abs() <= limit).all())  # NaN compares as false.
    return not ranks.most(int(not is_sound))


def _own_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _start_of(sample: Sample) -> Sample:
    length = min([_TOKENS, *(each.after for each in sample.observations)])
    return Sample(sample.prompt, sample.completion[:length])
