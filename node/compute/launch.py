"""What a daemon gives to `Child`. Only the child calls these, so only the child imports torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from node.engines.choice import EngineChoice
from node.protocol.run import CandidateRule, Precision, Recipe
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders

if TYPE_CHECKING:
    from node.compute.calibration import Calibration
    from node.compute.checker import Checker
    from node.compute.generator import Generator
    from node.compute.gradients import Gradients
    from node.compute.policy import LoadedPolicy
    from node.compute.trial import Trial
    from node.model.memory.choosing import Adviser


@dataclass(frozen=True)
class Compute:
    """The parts of a compute process. They take turns at one copy of the model, in `policy`."""

    policy: "LoadedPolicy"
    generator: "Generator"
    checker: "Checker"
    evaluator: "Generator"
    gradients: "Gradients"


#: `start_compute`, or what the simulator puts in its place.
StartCompute = Callable[[Recipe, EngineChoice, Capabilities], Compute]


def start_compute(
    recipe: Recipe, choice: EngineChoice | None = None, capabilities: Capabilities | None = None
) -> Compute:
    from node.compute.checker import Checker
    from node.compute.generator import Generator
    from node.compute.gradients import Gradients
    from node.compute.policy import LoadedPolicy

    policy = LoadedPolicy(recipe, choice or EngineChoice())
    graders = Graders(capabilities, recipe.grades_by)
    return Compute(
        policy=policy,
        generator=Generator(policy, graders),
        checker=Checker(policy, graders),
        evaluator=Generator(policy, graders, evaluates=True),
        gradients=Gradients(policy),
    )


def start_calibration(
    model: str,
    precision: Precision,
    choice: EngineChoice,
    temperature: float,
    seed: int,
    tokenizer: Path | None = None,
    candidates: CandidateRule | None = None,
) -> "Calibration":
    from node.compute.calibration import Calibration

    return Calibration(model, precision, choice, temperature, seed, tokenizer, candidates)


def start_trial(folder: Path, choice: EngineChoice) -> "Trial":
    from node.compute.trial import Trial

    return Trial(folder, choice)


def start_adviser() -> "Adviser":
    from node.model.memory.choosing import Adviser

    return Adviser()
