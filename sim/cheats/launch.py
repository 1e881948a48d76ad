"""A behaviour by its name. Its class takes the honest one's place in the node's compute process."""

import os

from node.compute.launch import Compute
from node.engines.choice import EngineChoice
from node.protocol.run import Recipe
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders
from sim.cheats.confessions import SPEED_VARIABLE

BEHAVIOURS = (
    "honest",
    "another-model",
    "quantised-weights",
    "old-weights",
    "no-adapter",
    "altered-prompt",
    "chosen-prompts",
    "planted-answer",
    "best-of-n",
    "wrong-temperature",
    "early-stop",
    "inflated-reward",
    "copied-submission",
    "forged-observation",
    "cut-episode",
    "replayed-episode",
    "blind-approval",
    "false-accusation",
    "faulty-gradients",
)
#: An honest worker in a run where another copies its groups.
OVERHEARD = "overheard"


def start_behaviour(
    name: str,
    recipe: Recipe,
    choice: EngineChoice | None = None,
    capabilities: Capabilities | None = None,
) -> Compute:
    from node.compute.checker import Checker
    from node.compute.generator import Generator
    from node.compute.gradients import Gradients
    from node.compute.policy import LoadedPolicy
    from sim.cheats.episodes import EPISODE_WORKERS
    from sim.cheats.gradients import FaultyGradients
    from sim.cheats.validators import VALIDATORS, NoSelfTest
    from sim.cheats.workers import WORKERS, Overheard, Slowed

    workers = WORKERS | EPISODE_WORKERS
    generator = Overheard if name == OVERHEARD else workers.get(name, Generator)
    if name == "honest" and SPEED_VARIABLE in os.environ:
        generator = Slowed
    checker = NoSelfTest if name in workers else VALIDATORS.get(name, Checker)
    policy = LoadedPolicy(recipe, choice or EngineChoice())
    graders = Graders(capabilities, recipe.grades_by)
    return Compute(
        policy=policy,
        generator=generator(policy, graders),
        checker=checker(policy, graders),
        evaluator=Generator(policy, graders, evaluates=True),
        gradients=(FaultyGradients if name == "faulty-gradients" else Gradients)(policy),
    )
