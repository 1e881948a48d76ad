"""Stand-ins for gradients, which say of which samples and weights they are the sum."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from node.compute.gradient_files import GradientFiles
from node.model.gradient import Gradient, Vector
from node.proof.rollouts import Group
from node.protocol.gradients import SUMS, GradientJob, WeightedSample
from node.protocol.run import Recipe
from node.runtime.child import ChildFailed
from sim.virtual.device import Device
from sim.virtual.groups import number_of, stand_in
from sim.virtual.spec import Friends, PoolPlan
from trainer.learner.updates import Update

# What packing leaves of a real gradient, by the bytes of a value.
_PACKED = {2: 0.75, 4: 0.87}
_BYTES_A_TOKEN = 5


def gradient_of(samples: Sequence[WeightedSample], version: float) -> Gradient:
    """Its one value counts the samples. Its sums tell any other set, or weights, from these."""
    marks = [hash((id(each), version)) % (1 << 24) for each in samples]
    sums = (float(sum(marks)), *[0.0] * (len(SUMS) - 1))
    return Gradient(np.array([len(samples)], np.float32), sums)


class PlannedGradientFiles(GradientFiles):
    """Keeps what every file holds, so that a file need only have its number and its size."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        width = 4 if self.is_exact else 2
        self._piece_size = int(recipe.trained_parameters * width * _PACKED[width] / self.pieces)
        self._contents: list[object] = []

    def write_samples(self, samples: Sequence[WeightedSample]) -> bytes:
        return self._file(samples, _BYTES_A_TOKEN * sum(each.length for each in samples))

    def read_samples(self, file: bytes) -> Sequence[WeightedSample]:
        return cast(Sequence[WeightedSample], self._contents[number_of(file)])

    def write_vector(self, values: Vector) -> list[bytes]:
        return [self._file(values, self._piece_size) for _ in range(self.pieces)]

    def read_vector(self, pieces: Sequence[bytes]) -> Vector:
        first, *others = (self._contents[number_of(each)] for each in pieces)
        if len(pieces) != self.pieces or any(each is not first for each in others):
            raise AssertionError("these are not the pieces of one vector")
        return cast(Vector, first)

    def _file(self, content: object, size: int) -> bytes:
        self._contents.append(content)
        return stand_in(len(self._contents) - 1, size)


class VirtualGradients:
    """A friend's gradients as a rate. A broken card multiplies each by `error`."""

    def __init__(self, plan: PoolPlan, device: Device, error: float = 1.0) -> None:
        self._updates = plan.config.training.updates
        self._device = device
        self._error = error
        self._samples: list[WeightedSample] = []
        self._version = 0.0

    def begin(
        self,
        folder: Path,
        job: GradientJob,
        weights: Vector | None,
        first_weights: Vector | None,
        reference: Vector | None = None,
    ) -> None:
        self._samples = []
        self._version = job.policy.step * self._updates if weights is None else float(weights[0])
        self._device.run_urgent(self._device.load(folder))

    def add(self, samples: Sequence[WeightedSample]) -> float:
        speed = self._device.speed(cast(Friends, self._device.rates).trains_per_second)
        seconds = sum(len(each.tokens) for each in samples) / speed
        self._device.run_urgent(seconds)
        self._samples += samples
        return seconds

    def take(self) -> Gradient:
        if self._device.is_failing:
            raise ChildFailed("the compute process was killed")
        right = gradient_of(self._samples, self._version)
        return Gradient(right.values * np.float32(self._error), right.sums)


class VirtualLearner:
    """The owner's learner as a rate. Its weights are only the count of the updates in them."""

    def __init__(self, plan: PoolPlan, device: Device, step: int) -> None:
        self.version = step * plan.config.training.updates
        self._plan = plan
        self._device = device
        self._samples: list[WeightedSample] = []

    def step(self, batch: Sequence[Group], folder: Path) -> dict[str, float]:
        self.version += self._plan.config.training.updates
        return {"loss": 0.0, "compute_seconds": self._train(sum(g.token_count for g in batch))}

    def add(self, samples: Sequence[WeightedSample], update: int) -> float:
        self._samples += samples
        return self._train(sum(len(each.tokens) for each in samples))

    def take(self) -> Gradient:
        samples, self._samples = self._samples, []
        return gradient_of(samples, self.version)

    def apply(self, update: Update, gradient: Gradient) -> dict[str, float]:
        self.version += 1
        return {"loss": 0.0}

    def vector(self) -> Vector:
        return np.array([self.version], np.float32)

    def reference(self) -> None:
        return None

    def publish(self, folder: Path) -> None:
        """The time that it takes is the plan's `publish_seconds`."""

    def _train(self, tokens: int) -> float:
        seconds = tokens / self._plan.owner.tokens_per_second
        self._device.run_urgent(seconds)
        return seconds
