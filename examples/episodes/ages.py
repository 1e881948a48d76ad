"""A plain environment of two turns. The ages are told only after the model's first guess."""

import random

NAMES = ["Max", "Kate", "Tom", "Anna", "Sam", "Mary", "John", "Lucy", "Ben", "Emma"]


class Ages:
    def reset(self, seed):
        """Returns what is added to the prompt, which here is all of it."""
        rng = random.Random(seed)
        self.ages = dict(zip(rng.sample(NAMES, 3), rng.sample(range(2, 10), 3), strict=True))
        self.name, self.replies = rng.choice([*self.ages]), []
        return f"How old is {self.name}?"

    def step(self, reply):
        """Returns the next observation, or None to end the episode."""
        self.replies.append(reply)
        facts = ", ".join(f"{name} is {age}" for name, age in self.ages.items())
        return f"{facts}." if len(self.replies) == 1 else None

    def get_reward(self):
        return float(len(self.replies) == 2 and self.replies[1][-1:] == str(self.ages[self.name]))
