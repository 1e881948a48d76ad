"""What a daemon gives to `Child`. Only the child calls these, so only the child imports torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from node.engines.choice import EngineChoice
from node.protocol.run import Precision, Recipe
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders

if TYPE_CHECKING:
    from node.compute.calibration import Calibration
    from node.compute.checker import Checker
    from node.compute.generator import Generator
    from node.compute.trial import Trial


@dataclass(frozen=True)
class Compute:
    """The two halves of a compute process. They share one loaded policy."""

    generator: "Generator"
    checker: "Checker"


#: `start_compute`, or what the simulator puts in its place.
StartCompute = Callable[[Recipe, EngineChoice, Capabilities], Compute]


def start_compute(
    recipe: Recipe, choice: EngineChoice | None = None, capabilities: Capabilities | None = None
) -> Compute:
    from node.compute.checker import Checker
    from node.compute.generator import Generator
    from node.compute.policy import LoadedPolicy

    policy = LoadedPolicy(recipe, choice or EngineChoice())
    graders = Graders(capabilities, recipe.grades_by)
    return Compute(Generator(policy, graders), Checker(policy, graders))


def start_calibration(
    model: str,
    precision: Precision,
    choice: EngineChoice,
    temperature: float,
    seed: int,
    tokenizer: Path | None = None,
) -> "Calibration":
    from node.compute.calibration import Calibration

    return Calibration(model, precision, choice, temperature, seed, tokenizer)


def start_trial(folder: Path, choice: EngineChoice) -> "Trial":
    from node.compute.trial import Trial

    return Trial(folder, choice)
