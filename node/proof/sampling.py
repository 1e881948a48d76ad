"""Seeded Gumbel-max sampling, which a validator can replay.

The vocabulary is cut into buckets of 256. A draw picks the bucket with the greatest log-mass plus
Gumbel noise, then the token in it with the greatest logit plus noise. That is exact sampling from
the softmax, on V / 256 + 256 noise values in place of V.

The noise is SplitMix64 of (seed, position, lane): integer arithmetic, the same on every device.
Changing any constant here makes honest rollouts of other versions look like fraud.
"""

import math

import torch

from node.proof.candidates import Bounds, lowest_logits
from node.protocol.run import CandidateRule, Sampling

_BUCKET = 256
_LANE_BITS = 20
_UNIFORM_BITS = 23
# This many logits stay in a CPU's cache, and their scratch copy needs no fresh pages.
_CPU_SLICE = 1 << 18
# An error that explains a draw is sought between these, in nats, to about 1% of its size.
_LEAST_ERROR, _MOST_ERROR = 1e-6, 1e3
_HALVINGS = 11
_DOUBTED_LOGITS = 1 << 21


def _signed(value: int) -> int:
    return value - (1 << 64)


_GAMMA = _signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))


def gumbel(seeds: torch.Tensor, positions: torch.Tensor, lanes: int) -> torch.Tensor:
    """Noise of shape `[draws, lanes]`, from int64 seeds and positions in the completion."""
    counters = (positions[:, None] << _LANE_BITS) + torch.arange(1, lanes + 1, device=seeds.device)
    state = seeds[:, None] + counters * _GAMMA
    for shift, multiplier in _ROUNDS:
        state = (state ^ _top(state, 64 - shift)) * multiplier
    # SplitMix64's last xor-shift leaves the top 31 bits alone. The uniform is exact in fp32.
    uniform = (_top(state, _UNIFORM_BITS).float() + 0.5) / (1 << _UNIFORM_BITS)
    return -(-uniform.log()).log()


def _top(state: torch.Tensor, bits: int) -> torch.Tensor:
    return (state >> (64 - bits)) & ((1 << bits) - 1)


class Distributions:
    """Next-token distributions, one a row of `logits`. Several draws may share a row.

    With a `rule`, only its candidates are drawn. `logprobs` are of the whole distribution all the
    same, as the learner's are.
    """

    def __init__(
        self, logits: torch.Tensor, temperature: float, rule: CandidateRule | None = None
    ) -> None:
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        self._rule = rule
        self._lowest = lowest_logits(logits, rule) if rule else None
        self._width = min(_BUCKET, logits.shape[1])
        if padding := -logits.shape[1] % self._width:
            logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
        self._buckets = logits.view(len(logits), -1, self._width)
        self._masses = _masses_of(self._buckets)

    def draw(
        self, rows: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        inner, outer = self._noise(seeds, positions)
        buckets, masses = self._of_candidates()
        bucket = (masses[rows] + outer).argmax(1)
        return bucket * self._width + (buckets[rows, bucket] + inner).argmax(1)

    def margins(
        self, rows: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        """By how many nats each token lost its draw, at the worse level. Zero if it replays.

        With a rule, the least error in the logits can make a token a candidate or not, and so
        decide a draw by far. The margin is then the least error that would explain the token.
        """
        inner, outer = self._noise(seeds, positions)
        buckets, masses = self._of_candidates()
        bucket = tokens // self._width
        margins = torch.maximum(
            _behind(masses[rows] + outer, bucket),
            _behind(buckets[rows, bucket] + inner, tokens % self._width),
        )
        if self._rule:
            is_finite = self._masses.logsumexp(1)[rows].isfinite()
            doubted = ((margins != 0) & is_finite).nonzero()[:, 0]
            at_once = max(1, _DOUBTED_LOGITS // self._buckets[0].numel())
            for some in doubted.split(at_once) if len(doubted) else ():
                noise = (inner[some], outer[some])
                margins[some] = _least_error(
                    self._buckets[rows[some]], self._rule, noise, tokens[some]
                )
        return margins

    def logprobs(self, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self._buckets.flatten(1)[rows, tokens] - self._masses.logsumexp(1)[rows]

    def _of_candidates(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The buckets, and their masses."""
        if self._lowest is None:
            return self._buckets, self._masses
        buckets = _without(self._buckets, self._buckets < self._lowest[:, None])
        return buckets, _masses_of(buckets)

    def _noise(
        self, seeds: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        noise = gumbel(seeds, positions, self._width + self._masses.shape[1])
        return noise[:, : self._width], noise[:, self._width :]


def draw_tokens(
    logits: torch.Tensor,
    sampling: Sampling,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    rows: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each seed, from `rows` or else its own row, and its log-probability.

    At a temperature of 0 it is the likeliest, which is then certain.
    """
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    if not sampling.temperature:
        return logits.argmax(1)[rows], torch.zeros_like(rows, dtype=torch.float32)
    distributions = Distributions(logits, sampling.temperature, sampling.candidates)
    # Logits that are not finite may give a token past the last, whose lookup would be fatal.
    tokens = distributions.draw(rows, seeds, positions).clamp(max=logits.shape[1] - 1)
    return tokens, distributions.logprobs(rows, tokens)


def _least_error(
    buckets: torch.Tensor,
    rule: CandidateRule,
    noise: tuple[torch.Tensor, torch.Tensor],
    tokens: torch.Tensor,
) -> torch.Tensor:
    """For each row, the least error within which its token could have won.

    At best, every token that might be a candidate adds to the token's own bucket, and only those
    that are sure to be are its rivals.
    """
    inner, outer = noise
    rows = torch.arange(len(tokens), device=tokens.device)
    bucket, lane = tokens // buckets.shape[2], tokens % buckets.shape[2]
    own = buckets[rows, bucket]
    logit = own[rows, lane]
    bounds = Bounds(buckets.flatten(1), rule)

    def explains(error: torch.Tensor) -> torch.Tensor:
        possible, certain = bounds.within(error[:, None])
        rivals = _without(buckets, buckets <= certain[:, None])
        masses = rivals.logsumexp(2)
        masses[rows, bucket] = _without(own, own < possible).logsumexp(1)
        beside = rivals[rows, bucket]
        beside[rows, lane] = logit
        margin = torch.maximum(_behind(masses + outer, bucket), _behind(beside + inner, lane))
        return (logit >= possible[:, 0]) & (margin <= error)

    low, high = (torch.full_like(logit, math.log(each)) for each in (_LEAST_ERROR, _MOST_ERROR))
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_enough = explains(middle.exp())
        low, high = torch.where(is_enough, low, middle), torch.where(is_enough, middle, high)
    return high.exp()


def _masses_of(buckets: torch.Tensor) -> torch.Tensor:
    rows = max(1, _CPU_SLICE // buckets[0].numel()) if buckets.is_cpu else len(buckets)
    return torch.cat([each.logsumexp(2) for each in buckets.split(rows)])


def _without(logits: torch.Tensor, left_out: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(left_out, -torch.inf)


def _behind(scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return scores.amax(1) - scores.gather(1, chosen[:, None])[:, 0]
