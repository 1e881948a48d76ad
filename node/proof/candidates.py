"""top-k, top-p and min-p: which tokens may be drawn, and which may be on another machine.

They apply in that order, after the temperature, as in transformers. Each keeps the likeliest
tokens, so together they come to one lowest logit. Tokens that tie with that one are kept too.
"""

import math

import torch

from node.protocol.run import CandidateRule

# A sort takes several copies of this many logits.
_LOGITS_AT_ONCE = 1 << 22
# On a CPU, top-p first looks whether this many tokens hold enough, as they nearly always do.
_USUALLY_ENOUGH = 512


def lowest_logits(logits: torch.Tensor, rule: CandidateRule) -> torch.Tensor:
    """For each row, the least that a candidate has, as `[rows, 1]`. It never waits for a GPU."""
    lowest = logits.amax(1, keepdim=True) + _log(rule.min_p)
    if not rule.top_k and rule.top_p == 1:
        return lowest
    parts = logits.split(max(1, _LOGITS_AT_ONCE // logits.shape[1]))
    return lowest.maximum(torch.cat([_lowest_by_rank(each, rule) for each in parts]))


class Bounds:
    """The candidates of a machine whose logits are not quite these."""

    def __init__(self, logits: torch.Tensor, rule: CandidateRule) -> None:
        self._rule = rule
        count = _count_of(logits, rule)
        ranked = logits.topk(min(count + 1, logits.shape[1])).values
        self._ranked = torch.nn.functional.pad(ranked, (0, 1), value=-torch.inf)
        # For each token but the first, the log of the odds that a likelier one is drawn.
        chances = ranked[:, :count].softmax(1)
        likelier = chances.cumsum(1)[:, :-1]
        the_rest = chances.flip(1).cumsum(1).flip(1)[:, 1:]
        self._odds = (likelier / the_rest).log()

    def within(self, error: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """If no difference of two logits is off by more than `error`, which is `[rows, 1]`.

        A token below the first result is then no candidate, and one above the second is sure to be.
        """
        rule, ranked = self._rule, self._ranked
        odds = _log(rule.top_p) - _log(1 - rule.top_p)
        last_that_may = (self._odds < odds + error).sum(1, keepdim=True)
        first_that_may_not = (self._odds < odds - error).sum(1, keepdim=True) + 1
        by_min_p = ranked[:, :1] + _log(rule.min_p)
        possible = ranked.gather(1, last_that_may).maximum(by_min_p) - error
        certain = ranked.gather(1, first_that_may_not).maximum(by_min_p) + error
        return possible, certain


def _lowest_by_rank(logits: torch.Tensor, rule: CandidateRule) -> torch.Tensor:
    count = _count_of(logits, rule)
    if logits.is_cpu and not rule.top_k and count > _USUALLY_ENOUGH:
        ranked = logits.topk(_USUALLY_ENOUGH).values
        lowest = _last_in_nucleus(ranked, logits, rule.top_p)
        flat = lowest[:, 0] == ranked[:, -1]
        lowest[flat] = _last_in_nucleus(logits[flat].topk(count).values, logits[flat], rule.top_p)
        return lowest
    ranked = logits.topk(count).values
    return ranked[:, -1:] if rule.top_p == 1 else _last_in_nucleus(ranked, ranked, rule.top_p)


def _last_in_nucleus(ranked: torch.Tensor, whole: torch.Tensor, top_p: float) -> torch.Tensor:
    """The logit of the token with which the likeliest first have `top_p` of the `whole`."""
    reached = (ranked - whole.logsumexp(1, keepdim=True)).exp().cumsum(1)
    return ranked.gather(1, (reached[:, :-1] < top_p).sum(1, keepdim=True))


def _count_of(logits: torch.Tensor, rule: CandidateRule) -> int:
    return min(rule.top_k or logits.shape[1], logits.shape[1])


def _log(share: float) -> float:
    return math.log(share) if share else -math.inf
