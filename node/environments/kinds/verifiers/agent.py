"""One episode. The environment runs as a task, which waits in its agent for each of our replies."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from verifiers.v1 import types
from verifiers.v1.agent import Agents, Interaction
from verifiers.v1.episode import EnvInfo, Episode
from verifiers.v1.graph import MessageNode
from verifiers.v1.session import call_hook, hook_boundary
from verifiers.v1.state import state_cls
from verifiers.v1.trace import AgentInfo, Trace, TraceTask
from verifiers.v1.utils.decorators import invoke

from node.environments.env import Env, EnvResponse, Row, awaited
from node.environments.kinds.tools import error_text
from node.environments.kinds.verifiers.toolbox import Toolbox
from node.environments.replies import ModelReply
from node.environments.tool_calls import ToolCall


class VerifiersEnv(Env):
    """One episode of `env`, which is the library's environment."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.traces: list[Any] = []
        self._answers = asyncio.Queue[EnvResponse | None]()
        self._replies = asyncio.Queue[ModelReply | None]()

    def begin(self, seed: int, row: Row) -> str:
        shape = self.env.taskset.task_type()
        data = shape.data_type().model_validate(row["task"])
        self.task = shape(data, self.env.taskset.config.task)
        self._running: asyncio.Task[None] = awaited(self._start())[0]
        opening = self._next_answer()
        if opening is None:
            raise RuntimeError("the environment ended without a turn of the model's")
        return "\n".join(opening.texts)

    def answer(self, reply: ModelReply) -> EnvResponse | None:
        self._replies.put_nowait(reply)
        return self._next_answer()

    def reward(self) -> float:
        self._replies.put_nowait(None)
        awaited(self._running)
        return float(self.traces[0].reward)

    async def ask(self, answer: EnvResponse) -> ModelReply | None:
        """None if a limit has ended the episode."""
        self._answers.put_nowait(answer)
        return await self._replies.get()

    def _next_answer(self) -> EnvResponse | None:
        answer: EnvResponse | None = awaited(self._answers.get())
        if answer is None:
            awaited(self._running)  # Raises what the environment did.
        return answer

    async def _start(self) -> tuple["asyncio.Task[None]"]:
        return (asyncio.create_task(self._run()),)

    async def _run(self) -> None:
        env = self.env
        task = self.task
        agents = Agents(env.config, lambda name, config: _Agent(self, name, config))
        try:
            await env.start()
            await env.setup(agents)
            await env.run(task, agents)
            about = {"env": EnvInfo(id=env.config.env_id), "task": _about(task)}
            await env.finalize(task, Episode(**about, traces=self.traces))
        finally:
            self._answers.put_nowait(None)


class _Agent:
    """Stands for the library's agent, and gets its replies from the episode."""

    trainable = True

    def __init__(self, episode: VerifiersEnv, name: str, config: Any) -> None:
        self.name = name
        self.config = config
        self._episode = episode

    async def run(self, task: Any, **_: object) -> Any:
        async with self.interaction(task) as interaction:
            await interaction.turn()
            interaction.trace.stop("agent_completed")
        return interaction.trace

    @asynccontextmanager
    async def interaction(self, task: Any, **_: object) -> AsyncIterator[Any]:
        own = self._episode.task.data
        given = task.data
        if self._episode.traces:
            raise RuntimeError("the environment runs its agent more than once, as two sequences")
        if (given.prompt, given.system_prompt) != (own.prompt, own.system_prompt):
            raise RuntimeError("the environment gives its agent another prompt than the task's")
        agent = AgentInfo(config=self.config, name=self.name)
        trace = Trace(task=_about(task), state=state_cls(type(task))(), agent=agent)
        self._episode.traces.append(trace)
        await invoke(task.setup, {"trace": trace, "runtime": _NO_RUNTIME})
        toolbox = await Toolbox.open(self._episode.env, trace)
        interaction = Interaction(_Rollout(self._episode, task, trace, toolbox))
        yield interaction
        await interaction.close()


class _Rollout:
    """As much of the library's class of this name as its `Interaction` uses."""

    def __init__(self, episode: VerifiersEnv, task: Any, trace: Any, toolbox: Toolbox) -> None:
        self.trace = trace
        self._episode = episode
        self._task = task
        self._toolbox = toolbox
        self.closed = False
        if system := task.data.system_prompt:
            self._add(types.SystemMessage(content=system))
        prompt = task.data.prompt or []
        messages = [types.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt
        for message in messages:
            self._add(message)

    @property
    def ok(self) -> bool:
        return self.trace.stop_condition is None

    async def step(self, messages: list[Any] | None, **_: object) -> None:
        """The model's turns, up to one that calls no tool."""
        for message in messages or ():
            self._add(message)
        answer = EnvResponse(tuple(types.content_text(each.content) for each in messages or ()))
        while await self._goes_on():
            reply = await self._episode.ask(answer)
            if reply is None:
                self.trace.stop("max_turns")
                return
            calls = reply.calls
            made = [
                types.ToolCall(
                    id=f"{self.trace.num_turns}.{n}",
                    name=each.name,
                    arguments=json.dumps(each.arguments),
                )
                for n, each in enumerate(calls)
            ]
            message = types.AssistantMessage(
                content=reply.content,
                reasoning_content=reply.thinking or None,
                tool_calls=made or None,
            )
            self._add(message, sampled=True)
            if not calls:
                return
            answer = await self._results(calls, [each.id for each in made])

    async def close(self) -> Any:
        if not self.closed:
            self.closed = True
            await invoke(self._task.finalize, {"trace": self.trace, "runtime": _NO_RUNTIME})
            await self._task.score(self.trace, _NO_RUNTIME)
            self.trace.is_completed = self.trace.ok = True
        return self.trace

    async def _results(self, calls: Sequence[ToolCall], ids: Sequence[str]) -> EnvResponse:
        texts = []
        errors = 0
        for call, call_id in zip(calls, ids, strict=True):
            try:
                texts.append(await self._toolbox.call(call))
            except Exception as error:  # A user's code may raise anything.
                texts.append(error_text(error))
                errors += 1
            self._add(types.ToolMessage(tool_call_id=call_id, content=texts[-1], name=call.name))
        return EnvResponse(tuple(texts), are_results=True, errors=errors)

    async def _goes_on(self) -> bool:
        for stop in self._task.hooks("stop"):
            if hook_boundary(stop, allow_trace=True) is not Trace:
                raise RuntimeError(f"{stop.__name__} needs the library's interception server")
            if self.ok and await call_hook(stop, {Trace: self.trace}):
                self.trace.stop(stop.__name__)
        return self.ok

    def _add(self, message: Any, sampled: bool = False) -> None:
        nodes = self.trace.nodes
        parent = len(nodes) - 1 if nodes else None
        nodes.append(MessageNode(parent=parent, message=message, sampled=sampled))


class _NoRuntime:
    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(f"the environment needs a runtime (it uses runtime.{name})")


_NO_RUNTIME = _NoRuntime()


def _about(task: Any) -> Any:
    return TraceTask(type=type(task).__name__, data=task.data, key=task.key, hash=task.hash)
