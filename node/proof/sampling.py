"""Seeded Gumbel-max sampling, which a validator can replay.

The vocabulary is cut into buckets of 256. A draw picks the bucket with the greatest log-mass plus
Gumbel noise, then the token in it with the greatest logit plus noise. That is exact sampling from
the softmax, on V / 256 + 256 noise values in place of V.

The noise is SplitMix64 of (seed, position, lane): integer arithmetic, the same on every device.
Changing any constant here makes honest rollouts of other versions look like fraud.
"""

import torch

_BUCKET = 256
_LANE_BITS = 20
_UNIFORM_BITS = 23
# This many logits stay in a CPU's cache, and their scratch copy needs no fresh pages.
_CPU_SLICE = 1 << 18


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
    """Next-token distributions, one a row of `logits`. Several draws may share a row."""

    def __init__(self, logits: torch.Tensor, temperature: float) -> None:
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        self._width = min(_BUCKET, logits.shape[1])
        if padding := -logits.shape[1] % self._width:
            logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
        self._buckets = logits.view(len(logits), -1, self._width)
        rows = max(1, _CPU_SLICE // logits.shape[1]) if logits.is_cpu else len(logits)
        self._masses = torch.cat([each.logsumexp(2) for each in self._buckets.split(rows)])

    def draw(
        self, rows: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        inner, outer = self._noise(seeds, positions)
        bucket = (self._masses[rows] + outer).argmax(1)
        return bucket * self._width + (self._buckets[rows, bucket] + inner).argmax(1)

    def margins(
        self, rows: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        """By how many nats each token lost its draw, at the worse level. Zero if it replays."""
        inner, outer = self._noise(seeds, positions)
        bucket = tokens // self._width
        return torch.maximum(
            _behind(self._masses[rows] + outer, bucket),
            _behind(self._buckets[rows, bucket] + inner, tokens % self._width),
        )

    def logprobs(self, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self._buckets.flatten(1)[rows, tokens] - self._masses.logsumexp(1)[rows]

    def _noise(
        self, seeds: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        noise = gumbel(seeds, positions, self._width + self._masses.shape[1])
        return noise[:, : self._width], noise[:, self._width :]


def draw_tokens(
    logits: torch.Tensor,
    temperature: float,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    rows: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each seed, from `rows` or else its own row, and its log-probability.

    At a temperature of 0 it is the likeliest, which is then certain.
    """
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    if not temperature:
        return logits.argmax(1)[rows], torch.zeros_like(rows, dtype=torch.float32)
    distributions = Distributions(logits, temperature)
    # Logits that are not finite may give a token past the last, whose lookup would be fatal.
    tokens = distributions.draw(rows, seeds, positions).clamp(max=logits.shape[1] - 1)
    return tokens, distributions.logprobs(rows, tokens)


def _behind(scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return scores.amax(1) - scores.gather(1, chosen[:, None])[:, 0]
