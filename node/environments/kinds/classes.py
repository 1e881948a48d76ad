"""A user's own environment. It is a class with `reset`, and then either `step` or, as in TRL,
public methods that are tools. Or it is a list of functions, as TRL's `tools`.
"""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from node.environments.env import Env, EnvFactory, EnvResponse, Row, awaited
from node.environments.kinds.tools import call_tools
from node.environments.replies import ModelReply
from node.errors import UserError
from node.protocol.episodes import MAX_ATTRIBUTES
from node.rewards.plugins import Plugin
from node.rewards.scores import as_score

_NO_TOOLS = ("reset", "get_reward")


def factory_of(plugin: Plugin, options: Row) -> EnvFactory:
    loaded = plugin.load(may_be_list=True)
    return ToolList(plugin, loaded) if isinstance(loaded, list) else ClassFactory(plugin, options)


class ToolList(EnvFactory, Env):
    """Functions that the model may call. They have no state of an episode's, and give no reward.

    One that stands for a function in a Python caller's process has that one's `json_schema`.
    """

    has_reward = False
    speaks = False
    columns = frozenset()

    def __init__(self, plugin: Plugin, functions: Sequence[Callable[..., Any]]) -> None:
        self._plugin = plugin
        self._tools = {each.__name__: each for each in functions}
        self.runs_only_here = any(hasattr(each, "json_schema") for each in functions)

    def new_env(self) -> Env:
        return self

    def code(self) -> Sequence[Plugin]:
        return (self._plugin,)

    def tools(self) -> list[Row]:
        return [
            getattr(each, "json_schema", None) or _schema_of(each) for each in self._tools.values()
        ]

    def begin(self, seed: int, row: Row) -> str:
        return ""

    def answer(self, reply: ModelReply) -> EnvResponse | None:
        return call_tools(self._tools, reply.calls) if reply.calls else None

    def reward(self) -> float:
        return 0.0


class ClassFactory(EnvFactory):
    """A user's class, or as in TRL any function that gives an object. It gets the `options`."""

    def __init__(self, plugin: Plugin, options: Row) -> None:
        self._plugin = plugin
        self._factory = plugin.load()
        self._options = options
        is_class = isinstance(self._factory, type)
        shape = self._factory if is_class else type(self._factory(**options))
        reset = getattr(shape, "reset", None)
        if not callable(reset):
            raise UserError(f"{plugin.target} is no environment: it has no method reset")
        self.columns = _parameters_of(reset)
        self.has_reward = hasattr(shape, "get_reward")
        methods = (name for name, _ in inspect.getmembers(shape, inspect.isfunction))
        public = [name for name in methods if name[0] != "_" and name not in _NO_TOOLS]
        self.speaks = hasattr(shape, "step")
        self._tools = [] if self.speaks else public

    def new_env(self) -> Env:
        return ClassEnv(self._factory(**self._options), self._tools)

    def code(self) -> Sequence[Plugin]:
        return (self._plugin,)

    def tools(self) -> list[Row]:
        if not self._tools:
            return []
        instance = self._factory(**self._options)
        return [_schema_of(getattr(instance, name)) for name in self._tools]


class ClassEnv(Env):
    """An instance of a user's class, with the names of its methods that are tools."""

    def __init__(self, instance: Any, tools: Sequence[str]) -> None:
        self._instance = instance
        self._tools = {name: getattr(instance, name) for name in tools}

    def begin(self, seed: int, row: Row) -> str:
        offered = row | ({"seed": seed} if row.get("seed") is None else {})
        taken = _parameters_of(self._instance.reset)
        if taken is not None:
            offered = {name: value for name, value in offered.items() if name in taken}
        return _text_from("reset", self._instance.reset(**offered)) or ""

    def answer(self, reply: ModelReply) -> EnvResponse | None:
        if not hasattr(self._instance, "step"):
            return call_tools(self._tools, reply.calls) if reply.calls else None
        observation = _text_from("step", self._instance.step(reply.text))
        return None if observation is None else EnvResponse((observation,))

    def reward(self) -> float | None:
        if not hasattr(self._instance, "get_reward"):
            return 0.0
        return as_score(awaited(self._instance.get_reward()))

    def attributes(self) -> Row:
        """TRL's reward functions read them. The shortest are kept, for as long as there is room."""
        if hasattr(self._instance, "get_reward"):
            return {}
        texts = {}
        for name in dir(self._instance):
            with suppress(Exception):  # It is not JSON, or is a property that raises.
                if not name.startswith("_"):
                    texts[name] = json.dumps(getattr(self._instance, name))
        kept = {}
        room = MAX_ATTRIBUTES
        for name in sorted(texts, key=lambda name: len(texts[name])):
            room -= len(json.dumps(name)) + len(texts[name]) + 4
            if room > 0:
                kept[name] = json.loads(texts[name])
        return kept


def _schema_of(function: Callable[..., Any]) -> Row:
    from transformers.utils.chat_template_utils import get_json_schema

    return get_json_schema(function)


def _parameters_of(reset: Callable[..., Any]) -> frozenset[str] | None:
    """The names that it takes, or None if it takes any."""
    parameters = inspect.signature(reset).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else frozenset(parameters)


def _text_from(method: str, result: Any) -> str | None:
    text = awaited(result)
    if text is not None and not isinstance(text, str):
        raise TypeError(f"{method} must return text or None, not {text!r:.80}")
    return text
