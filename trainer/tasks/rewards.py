"""From the names in a config to the `Rewards` by which its owner grades."""

from collections.abc import Sequence
from dataclasses import replace

from node.errors import UserError
from node.rewards.capabilities import BUILT_IN, Capabilities
from node.rewards.grading import Graders
from node.rewards.rewards import RewardFormula, Rewards
from trainer.config import GradingConfig, SourceConfig
from trainer.tasks.environments import env_spec_of


def owners_rewards(
    sources: Sequence[SourceConfig], capabilities: Capabilities, limits: GradingConfig
) -> Rewards:
    """The rewards of these sources. This may load their environments, and the caller closes it."""
    formulas = []
    for source in sources:
        formula = formula_of(source, capabilities)
        if env := env_spec_of(source, capabilities):
            formula = replace(formula, env_has_reward=env.traits.has_reward)
        formulas.append(formula)
    graders = Graders(capabilities, parallel=limits.parallel, timeout=limits.timeout)
    return Rewards(graders, formulas)


def formula_of(source: SourceConfig, capabilities: Capabilities) -> RewardFormula:
    """The grader and the reward functions that a source names."""
    built_in = []
    plugins = []
    weights = {}
    for name, weight in source.weights.items():
        if name in (*BUILT_IN, "code"):
            built_in.append(name)
        elif plugin := capabilities.plugin(name):
            plugins.append(plugin)
        else:
            raise UserError(
                f"the reward {name!r} is not one of {', '.join(BUILT_IN)} or code, and no "
                f"package provides it; pass --plugin FILE.py:{name}"
            )
        weights[name.partition("@")[0]] = weight
    if len(built_in) > 1:
        raise UserError(f"a source has one built-in reward at most, not {' and '.join(built_in)}")
    return RewardFormula(built_in[0] if built_in else None, tuple(plugins), weights)
