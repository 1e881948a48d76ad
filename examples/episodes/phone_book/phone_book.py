"""A task set for the library verifiers, with one tool. It knows nothing of intellect-node."""

import random

import verifiers.v1 as vf

__all__ = ["PhoneBookTaskset"]


class Entry(vf.TaskData):
    number: str


class Lookups(vf.State):
    count: int = 0


class Book(vf.Toolset[vf.ToolsetConfig, Lookups]):
    async def setup_task(self, task):
        self.entry = task

    @vf.tool
    def look_up(self, name: str) -> str:
        """Gives a person's phone number."""
        self.state.count += 1
        return self.entry.number if name == self.entry.name else "There is no such person."


class Question(vf.Task[Entry, Lookups]):
    @classmethod
    def toolsets(cls, config):
        return [Book(vf.ToolsetConfig())]

    @vf.reward(weight=1.0)
    async def is_right(self, trace: vf.Trace) -> float:
        return float(self.data.number in trace.last_reply)

    @vf.reward(weight=0.1)
    async def asked_once(self, trace: vf.Trace) -> float:
        return float(trace.state.count == 1)


class PhoneBookConfig(vf.TasksetConfig):
    num_tasks: int = 100


class PhoneBookTaskset(vf.Taskset[Question, PhoneBookConfig]):
    def load(self):
        rng = random.Random(0)
        for _ in range(self.config.num_tasks):
            name, number = rng.choice(["Max", "Kate", "Tom"]), str(rng.randrange(1000, 10_000))
            prompt = f"What is the phone number of {name}?"
            yield Question(Entry(name=name, prompt=prompt, number=number), self.config.task)
