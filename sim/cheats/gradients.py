"""A certified node that means well, and whose card is broken."""

from node.compute.gradients import Gradients
from node.model.gradient import Gradient


class FaultyGradients(Gradients):
    """Every third value has the wrong sign, so the gradient is finite and has the right length."""

    def take(self) -> Gradient:
        right = super().take()
        values = right.values.copy()
        values[::3] *= -1
        return Gradient(values, right.sums)
