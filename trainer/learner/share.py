"""How the samples of one update are divided among the ranks, and packed into passes."""

from collections.abc import Sequence
from itertools import accumulate

from node.compute.backward import Packed
from node.protocol.gradients import WeightedSample
from trainer.learner.ranks import Ranks

_FILLER = WeightedSample((0,), (0,), (), advantage=0.0, weight=0.0, logprobs=b"")


def share_of(samples: Sequence[WeightedSample], ranks: Ranks, limit: int) -> Packed:
    """This rank's part, in packs of at most `limit` tokens."""
    # Each rank takes a stretch of about as many tokens, which keeps most groups together.
    ends = list(accumulate(each.length for each in samples))
    stretches = zip(samples, ends, strict=True)
    own = [each for each, end in stretches if (end - 1) * ranks.count // ends[-1] == ranks.own]
    packs = Packed.of(own, limit, ranks.device).packs
    # Every pass is a collective, so a rank with fewer packs adds some of no weight.
    (filler,) = Packed.of([_FILLER], limit, ranks.device).packs
    filler.numbers = [len(own)]
    packs += [filler] * (max(1, ranks.most(len(packs))) - len(packs))
    return Packed([*own, _FILLER], packs)
