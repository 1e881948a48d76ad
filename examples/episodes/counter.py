"""A class for TRL's `environment_factory`, with the reward function that TRL would call."""

import random


class Counter:
    def reset(self, **kwargs):
        self.value, self.target = 0, random.randint(1, 9)
        return f"Raise the counter to {self.target}."

    def increment(self, step: int) -> int:
        """
        Raises the counter.

        Args:
            step: How much to add to it.

        Returns:
            Its new value.
        """
        self.value += step
        return self.value


def closeness(environments, **kwargs):
    return [1 / (1 + abs(each.value - each.target)) for each in environments]
