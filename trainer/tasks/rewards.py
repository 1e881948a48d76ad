"""From the names in a config to a source's graders, and what is kept of a task for them."""

from dataclasses import dataclass, field

import msgspec

from node.errors import UserError
from node.protocol.run import OWNER, is_plugin
from node.protocol.tasks import Task
from node.rewards.capabilities import BUILT_IN, Capabilities
from node.rewards.plugins import Plugin
from trainer.config import SourceConfig
from trainer.tasks.problem import Problem


@dataclass(frozen=True)
class Rewards:
    """Those that a source names. With none, each row's schema chooses a built-in one."""

    built_in: str | None = None
    plugins: tuple[Plugin, ...] = ()
    weights: dict[str, float] = field(default_factory=dict)


def rewards_of(source: SourceConfig, capabilities: Capabilities) -> Rewards:
    built_in, plugins, weights = [], [], {}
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
    return Rewards(next(iter(built_in), None), tuple(plugins), weights)


class GradingSpec(msgspec.Struct, frozen=True):
    """What is needed to grade a task. Where the owner grades, it never leaves the owner's machine.

    `source` is its number in the config. The others are as in `Problem`.
    """

    source: int
    grader: str
    answer: str
    columns: str
    place: str

    @classmethod
    def of(cls, problem: Problem, source: int = 0) -> "GradingSpec":
        """An edit renames a plug-in, so that name is not kept."""
        grader, answer = ("", "") if is_plugin(problem.grader) else (problem.grader, problem.answer)
        return cls(source, grader, answer, problem.columns, problem.place)

    @classmethod
    def within(cls, grader: str, task: Task, source: int = 0) -> "GradingSpec":
        """Of a task in the pages that have answers."""
        grader = task.episode.grader if task.episode else grader
        if grader == OWNER:
            return msgspec.json.decode(task.answer, type=cls)
        return cls.of(
            Problem("", task.answer, grader, columns=task.answer * is_plugin(grader)), source
        )

    def as_answer(self) -> str:
        return msgspec.json.encode(self).decode()
