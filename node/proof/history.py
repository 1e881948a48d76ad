"""A key's statistics, pooled over its groups. No torch.

The thresholds have room for any honest device, and for the luck of one short group. A cheat can
hide in both. So each group is also held against the earlier ones of the same key and device.
"""

from dataclasses import dataclass

from node.proof.thresholds import MEANS, PROFILES, limit
from node.protocol.thresholds import Statistics, Thresholds

# Each group counts for this much of the one after it, since rounding drifts as the policy does.
_DECAY = 15 / 16
# A group's mean mantissa error may be this many times its key's, plus this share of `noise`.
_TIMES_OWN = 2.0
_SHARE_OF_NOISE = 0.25


@dataclass(frozen=True)
class History:
    """A key's mean statistics, as moving averages over its `tokens`."""

    tokens: float = 0.0
    mean_mantissa: float = 0.0
    mean_margin: float = 0.0

    def after(self, statistics: Statistics, tokens: int) -> "History":
        total = _DECAY * self.tokens + tokens
        means = {}
        for name in MEANS:
            old = getattr(self, name)
            means[name] = old + (getattr(statistics, name) - old) * tokens / total
        return History(total, **means)

    def excess(self, thresholds: Thresholds, share: float = 1.0) -> str | None:
        """Which mean is beyond this share of `noise`, if any. That is tighter over many tokens."""
        tokens = max(1, round(self.tokens))
        for name in MEANS:
            mean = getattr(self, name)
            most = share * limit(thresholds, "noise", name, tokens)
            if mean > most:
                return f"{name.replace('_', ' ')} {mean:.3g} over {tokens} tokens, limit {most:.3g}"
        return None

    def most_mantissa(self, tokens: int, thresholds: Thresholds) -> float:
        """The limit for the next group. The margins have none, as one flipped draw can set them."""
        noise = limit(thresholds, "noise", "mean_mantissa", tokens)
        own = _TIMES_OWN * self.mean_mantissa + _SHARE_OF_NOISE * noise
        # Any two devices may round a few values apart, which is all that fp32 has room for.
        least = limit(PROFILES["fp32"], "noise", "mean_mantissa", tokens)
        return max(own, least) if self.tokens else noise

    def objection(self, statistics: Statistics, tokens: int, thresholds: Thresholds) -> str | None:
        """Why a group that is within `noise` may not be added, if it may not."""
        most = self.most_mantissa(tokens, thresholds)
        if statistics.mean_mantissa > most:
            return (
                f"mean mantissa {statistics.mean_mantissa:.3g}, limit {most:.3g} "
                f"for a key whose own is {self.mean_mantissa:.3g}"
            )
        return self.after(statistics, tokens).excess(thresholds)
