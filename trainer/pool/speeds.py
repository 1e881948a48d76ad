"""How many tokens a second each key has lately delivered. No I/O."""

import math
from collections.abc import Callable

from node.bounded import keep_newest

# Each measurement counts for this much of the one after it.
_DECAY = 0.8
_MAX_KEYS = 20_000


class Speeds:
    """A moving average of tokens over seconds, for each key."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # Tokens, seconds, and when they were last added to.
        self._sums: dict[str, tuple[float, float, float]] = {}

    def note(self, key: str, tokens: int, seconds: float) -> None:
        """Work that came to nothing is noted with no tokens. Work that was not timed is not."""
        if seconds > 0:
            before, spent, _ = self._sums.pop(key, (0.0, 0.0, 0.0))
            self._sums[key] = (_DECAY * before + tokens, _DECAY * spent + seconds, self._clock())
            keep_newest(self._sums, _MAX_KEYS)

    def of(self, key: str, within: float = math.inf) -> float | None:
        """None if the key has delivered nothing, or was not measured `within` so many seconds."""
        tokens, seconds, when = self._sums.get(key, (0.0, 0.0, 0.0))
        return tokens / seconds if tokens >= 1 and self._clock() - when <= within else None
