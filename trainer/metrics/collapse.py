"""The paper's early signs of a collapse (section 3.5), from the metrics of each step. No I/O."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median

_WINDOW = 10
# A metric, how many times its lowest median is a warning, and the least median that can be one.
_SIGNS = {"grad_norm": (2.0, 0.0), "clip_ratio": (2.0, 0.002), "entropy": (1.25, 0.01)}
_WORDS = {
    "grad_norm": "the gradient norm is climbing",
    "clip_ratio": "the clip ratio is climbing",
    "entropy": "the entropy has turned upward",
}


class CollapseWatch:
    """Follows the median of each of those metrics over the last steps."""

    def __init__(self) -> None:
        self._recent = {name: deque[float](maxlen=_WINDOW) for name in _SIGNS}
        self._lowest = dict.fromkeys(_SIGNS, math.inf)

    def see(self, metrics: Mapping[str, float]) -> list[str]:
        """New warnings. One is repeated only if its metric climbs as much again."""
        warnings = []
        for name in _SIGNS.keys() & metrics.keys():
            recent = self._recent[name]
            recent.append(metrics[name])
            if len(recent) == _WINDOW:
                factor, least = _SIGNS[name]
                now = median(recent)
                lowest = min(now, self._lowest[name])
                self._lowest[name] = lowest
                if now > max(factor * lowest, least):
                    warnings.append(f"{_WORDS[name]}: {now:.3g}, from {lowest:.3g}")
                    self._lowest[name] = now
        return sorted(warnings)
