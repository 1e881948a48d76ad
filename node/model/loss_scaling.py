"""Gradients through a model in fp16, which would underflow as they are.

An adapter learns on the copy of the base that also generates, so it cannot have another precision.
"""

from collections.abc import Iterable, Sequence
from statistics import median

import torch

# What a usual token's loss counts for. A gradient that then overflows lowers it, and is made again.
_HIGHEST, _LOWEST = 256.0, 1 / 256
_FALL = 16.0
# For each gradient that does not. So at worst one in 57 is made twice.
_RISE = 1.05


class LossScaling:
    """The factor by which a loss is multiplied before its backward pass. Only fp16 needs one."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._is_needed = dtype == torch.float16
        self._level = _HIGHEST

    def scale_for(self, token_weights: Sequence[float]) -> float:
        """For samples whose tokens have these weights in the loss."""
        counted = [each for each in token_weights if each]
        return self._level / median(counted) if self._is_needed and counted else 1.0

    def unscale(self, weights: Iterable[torch.Tensor], scale: float) -> bool:
        """Divides their gradients. False if they must be made again, with the next scale."""
        gradients = [each.grad for each in weights if each.grad is not None]
        if not self._is_needed or not gradients:
            return True
        if torch.nn.utils.get_total_norm(gradients).isfinite():
            self._level = min(_HIGHEST, self._level * _RISE)
        elif self._level > _LOWEST:
            self._level /= _FALL
            return False
        else:  # The cause is not the scale.
            self._level = _HIGHEST
        for each in gradients:
            each.div_(scale)
        return True
