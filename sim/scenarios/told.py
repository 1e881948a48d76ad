"""The environment of the scenario `episodes`."""

import random


class Told:
    """After the model's first turn it tells a digit, which nothing in the prompt gives away."""

    def reset(self, seed: int) -> None:
        self._digit = str(random.Random(seed).randrange(5))
        self._replies: list[str] = []

    def step(self, reply: str) -> str | None:
        self._replies.append(reply)
        return self._digit * 4 + "=" if len(self._replies) == 1 else None

    def get_reward(self) -> float:
        return float(self._replies[1:] == [self._digit])
