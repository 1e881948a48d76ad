"""A key's record with the certified validators, and the sequential test on it. No I/O.

The test is Page's CUSUM between an honest key, of whose groups at most 1% are marginal, and one
with half. If those groups are independent, an honest key is slashed less than once in 10^8 groups.
"""

import math
from dataclasses import dataclass

_HONEST, _DISHONEST = 0.01, 0.5
_LIMIT = math.log(1e8)


@dataclass
class Trust:
    """The test's `score`, and the groups that have `passed` since the last one that did not."""

    passed: int = 0
    score: float = 0.0

    def confirm(self) -> None:
        self.passed += 1
        self.score = max(0.0, self.score + math.log((1 - _DISHONEST) / (1 - _HONEST)))

    def doubt(self, marginal: bool) -> None:
        self.passed = 0
        if marginal:
            self.score += math.log(_DISHONEST / _HONEST)

    @property
    def is_broken(self) -> bool:
        return self.score >= _LIMIT
