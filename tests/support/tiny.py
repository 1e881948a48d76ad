"""The tiny model as a checkpoint, with a recipe whose completions span several proofs."""

from pathlib import Path

from node.compute.launch import start_compute
from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.proof.rollouts import write_groups
from node.protocol.fields import Blob
from node.protocol.run import Recipe, Sampling, Source
from node.protocol.tasks import Assignment, Task
from node.rewards.grading import Graders
from trainer.config_loading import config_from


def tiny_config(steps=10, **training):
    table = {
        "model": "tiny",
        "steps": steps,
        "tasks": {"source": "tiny"},
        "training": {"groups_per_step": 2, "learning_rate": 1e-3, "warmup_steps": 0} | training,
    }
    return config_from(table, Path("run.toml"))


def write(learner, folder):
    learner.publish(folder)
    learner.flush()
    return folder


class Tiny:
    sampling = Sampling(group_size=8, max_tokens=40, temperature=1.0, stop=frozenset([6]))

    def __init__(self, root):
        from trainer.learner.learner import Learner
        from trainer.model.starting_model import StartingModel

        self.description = root / "description"
        model = StartingModel("tiny").describe(self.description)
        self.folder = write(Learner(tiny_config(), self.description), root / "policy")
        source = Source("number", 1, 1, Blob.of(b"index"))
        self.recipe = Recipe(model, "fp32", self.sampling, (source,), 5)
        self.compute = start_compute(self.recipe)

    def assignments(self, slots=range(2)):
        return [
            Assignment(
                0,
                slot,
                Task((slot % 5, 1, 2, 3, 5), str(slot % 5)),
                "number",
                tuple(range(8 * slot, 8 * slot + 8)),
            )
            for slot in slots
        ]

    def groups(self, slots=range(2)):
        return self.compute.generator.make_groups(
            self.folder, self.assignments(slots), self.sampling
        )

    def file_from(self, generator, work):
        """What a worker with this generator submits."""
        from sim.cheats.workers import LeaseByLease  # `make test-gpu` does without the network.

        if isinstance(generator, LeaseByLease):
            return write_groups(generator.fill(self.folder, work))
        return write_groups(generator.make_groups(self.folder, work, self.sampling))

    def as_a(self, cheat):
        return cheat(LoadedPolicy(self.recipe, EngineChoice()), Graders())
