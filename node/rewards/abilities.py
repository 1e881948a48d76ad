"""Which graders a node has, as its own command line decides."""

from dataclasses import dataclass

from node.errors import UserError
from node.protocol.run import OWNER, Source, is_plugin
from node.rewards.plugins import REWARD_GROUP, TASKS_GROUP, Plugin, find_plugins, how_to_get
from node.rewards.sandbox import sandbox_problem

BUILT_IN = ("majority", "math", "number")


@dataclass(frozen=True)
class Abilities:
    code: bool = False
    plugins: tuple[Plugin, ...] = ()
    generators: tuple[Plugin, ...] = ()

    @property
    def graders(self) -> tuple[str, ...]:
        code = ["code"] if self.code else []
        return (*BUILT_IN, OWNER, *code, *(each.label for each in self.plugins))

    def plugin(self, name: str) -> Plugin | None:
        """By its name, or by its label."""
        if name in (*BUILT_IN, "code", OWNER):
            return None
        return next((each for each in self.plugins if name in (each.name, each.label)), None)

    def lacks(self, source: Source) -> str | None:
        """What to do in order to get these tasks."""
        if source.reward in self.graders:
            return None
        if source.reward == "code":
            return "code tasks need --allow-code"
        if not is_plugin(source.reward):
            return f"the reward {source.reward!r} needs a newer intellect-node"
        return f"the reward {source.reward} is missing: {how_to_get(source.reward, source.package)}"


def abilities_from(allow_code: bool, plugins: list[str] | None) -> Abilities:
    if allow_code and (problem := sandbox_problem()):
        raise UserError(f"cannot run code: {problem}")
    rewards, generators = (find_plugins(g, plugins or []) for g in (REWARD_GROUP, TASKS_GROUP))
    return Abilities(allow_code, tuple(rewards.values()), tuple(generators.values()))
