"""Loads a task set by its id, and refuses those that cannot be run here."""

from collections.abc import Iterator, Sequence
from typing import Any

from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.task import TaskConfig
from verifiers.v1.utils import loaders
from verifiers.v1.utils.decorators import discover_decorated

from node.environments.env import Env, EnvFactory, Row, awaited, forbid_network
from node.environments.kinds.verifiers.agent import VerifiersEnv
from node.environments.kinds.verifiers.toolbox import Toolbox, toolsets_of
from node.errors import UserError
from node.rewards.plugins import Plugin

# Of a task set that has no end.
_MOST_ROWS = 10_000


class Verifiers(EnvFactory):
    """A task set of the library verifiers. `options` are its own."""

    needs_own_rows = True

    def __init__(self, name: str, options: Row) -> None:
        if "system_prompt" in options or {*options.get("task", ())} & {*TaskConfig.model_fields}:
            raise UserError(
                "the options system_prompt, task.judges, task.stops, task.metrics and task.rewards "
                "are refused, since they name files and code on each volunteer's machine"
            )
        self._module = loaders.import_taskset(name).__name__
        config = loaders.resolve_env_config({"taskset": options | {"id": name}})
        self._env = loaders.load_environment(config)
        if cause := next(_obstacles(self._env), None):
            raise UserError(f"{name} cannot be run on strangers' machines: {cause}")

    def new_env(self) -> Env:
        return VerifiersEnv(self._env)

    def code(self) -> Sequence[Plugin]:
        is_bundled = self._module.startswith("verifiers.")
        return () if is_bundled else (Plugin("", "", self._module, self._module),)

    def tools(self) -> list[Row]:
        return list(awaited(Toolbox.open(self._env)).schemas)

    def rows(self, seed: int) -> Iterator[Row]:
        tasks = self._env.taskset
        for task in tasks if tasks.bounded else tasks.take(_MOST_ROWS):
            if task.data.image or discover_decorated(task, "intercept"):
                need = "a container" if task.data.image else "the library's interception server"
                raise UserError(f"its task {task.data.idx} needs {need}")
            data = task.data.model_dump(mode="json")
            opening = {"prompt": data["prompt"] or "", "system": data["system_prompt"]}
            yield opening | {"task": data}

    def after_fork(self) -> None:
        forbid_network()


def _obstacles(env: Any) -> Iterator[str]:
    agents = agent_config_fields(env.config)
    taskset = env.config.taskset
    if len(agents) > 1:
        yield f"it has several agents ({', '.join(agents)})"
    if env.taskset.task_type().NEEDS_CONTAINER:
        yield "it needs a container"
    if taskset.task.judges:
        yield "its reward comes from a judge model"
    for agent in agents.values():
        if agent.model or agent.client:
            yield "its agent is another model"
        # A task set that names no harness gets bash, but does not depend on it.
        own = loaders.default_harness_id(taskset.id).replace("bash", "null")
        harness = agent.harness.id if agent.harness else own
        if harness != "null":
            yield f"it needs the harness {harness}, which is a program of its own"
    for toolset in toolsets_of(env):
        runtime = getattr(toolset.config, "runtime", None)
        if getattr(toolset.config, "url", None) or (runtime and runtime.type != "subprocess"):
            yield f"its tools {type(toolset).__name__} run on a server or in a container"
