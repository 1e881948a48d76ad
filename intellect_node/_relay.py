"""Lets the trainer call reward functions and tools that live in the caller's process.

So they may be lambdas, closures or cells of a notebook, and use whatever the caller has loaded.
"""

import asyncio
import inspect
import keyword
import os
import re
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from intellect_node._fingerprint import fingerprint
from intellect_node._tools import TOOLS, Tool, schema_of

#: A function with TRL's signature, or the name of a built-in reward or a plug-in.
Reward = Callable[..., Any] | str
Rewards = Sequence[Reward] | Mapping[Reward, float]

ADDRESS_VARIABLE = "INTELLECT_REWARDS"
_TAKEN = ("code", "environment", "majority", "math", "number", "owner", "relayed")
_LOGGERS = ("log_metric", "log_extra")
# By its fingerprint after a run, the version that a function had before. What it has cached or
# counted meanwhile is no edit, so the same call still resumes that run.
_VERSIONS: dict[str, str] = {}


def relayed(name: str) -> Callable[..., Any]:
    """The trainer's stand-in for the caller's function of this name."""

    def call(**offered: Any) -> Any:
        loggers = {each: offered.pop(each) for each in _LOGGERS}
        offered["trainer_state"] = SimpleNamespace(**vars(offered["trainer_state"]))
        rewards, logged = _ask_caller("reward", name, offered)
        for logger, arguments in logged:
            loggers[logger](*arguments)
        return rewards

    return call


def relayed_tool(schema: dict[str, Any]) -> Callable[..., Any]:
    """The same for the tool that has this JSON schema."""

    def call(**arguments: Any) -> str:
        has_failed, text = _ask_caller("tool", call.__name__, arguments)
        if has_failed:
            raise RuntimeError(text)
        return str(text)

    call.__name__ = schema["function"]["name"]
    vars(call)["json_schema"] = schema
    return call


def _ask_caller(kind: str, name: str, arguments: dict[str, Any]) -> Any:
    try:
        with Client(os.environ[ADDRESS_VARIABLE]) as connection:
            connection.send((kind, name, arguments))
            return connection.recv()
    except (EOFError, ConnectionError, FileNotFoundError):
        # The caller hangs up only as it stops the trainer, which then ends this process.
        threading.Event().wait()


class Relay:
    """The caller's end: a socket on which the trainer calls its reward functions and tools.

    `folder` must be private, since whoever can reach the socket can send pickles.
    """

    def __init__(self, rewards: Rewards, folder: Path, tools: Sequence[Tool] = ()) -> None:
        weights = rewards.items() if isinstance(rewards, Mapping) else [(r, 1.0) for r in rewards]
        self.weights: dict[str, float] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        for reward, weight in weights:
            if isinstance(reward, str):
                name = reward
            elif callable(reward):
                name = self._name_for(reward)
                self._functions[name] = reward
            else:
                raise TypeError(f"a reward must be a function or a name, not {reward!r:.80}")
            self.weights[name] = float(weight)
        self._file = folder / "relayed_rewards.py"
        # The trainer knows of a changed function by this file's digest.
        self._versions = {name: _version(each) for name, each in self._functions.items()}
        lines = [f"{n} = relayed({n!r})  # {version}" for n, version in self._versions.items()]
        self._file.write_text("\n".join(["from intellect_node._relay import relayed", *lines]))
        self._tools = {each.__name__: each for each in tools}
        self._tool_versions = [*map(_version, tools)]
        self._tools_file = folder / "relayed_tools.py"
        self._tools_file.write_text(_relayed_tools(tools, self._tool_versions), "utf-8")
        self.address = str(folder / secrets.token_hex(4))
        self.socket = socket.create_server(self.address, family=socket.AF_UNIX)
        # A notebook has a running loop already, so async functions get one in another thread.
        self._thread = ThreadPoolExecutor(1)
        self._loop = asyncio.new_event_loop()

    @property
    def plugins(self) -> list[str]:
        tools = [f"{self._tools_file}:{TOOLS}"] if self._tools else []
        return [*(f"{self._file}:{name}" for name in self._functions), *tools]

    def close(self) -> None:
        self.socket.close()
        self._thread.submit(self._loop.close)
        self._thread.shutdown(wait=False)
        for name, function in self._functions.items():
            _VERSIONS[fingerprint(function)] = self._versions[name]
        for tool, version in zip(self._tools.values(), self._tool_versions, strict=True):
            _VERSIONS[fingerprint(tool)] = version

    def answer(self) -> None:
        """Answers one call, in this thread. What a reward function raises is raised here."""
        with Connection(self.socket.accept()[0].detach()) as connection:
            try:
                kind, name, offered = connection.recv()
            except (EOFError, OSError):
                return
            if kind == "tool":
                reply = self._use(self._tools[name], offered)
            else:
                reply = self._call(self._functions[name], offered)
            with suppress(OSError):  # The trainer has given up on it.
                connection.send(reply)

    def _call(self, function: Callable[..., Any], offered: dict[str, Any]) -> object:
        logged: list[tuple[str, tuple[object, object]]] = []

        def log_metric(name: object, value: Any) -> None:
            logged.append(("log_metric", (str(name), float(value))))

        def log_extra(column: object, values: Iterable[object]) -> None:
            logged.append(("log_extra", (str(column), [str(each) for each in values])))

        offered |= {"log_metric": log_metric, "log_extra": log_extra}
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        return _scores_of(function, self._awaited(function(**offered))), logged

    def _use(self, tool: Tool, arguments: dict[str, Any]) -> object:
        """Whether it has failed, and the text of its result or its error."""
        try:
            return False, str(self._awaited(tool(**arguments)))
        except Exception as error:  # The model is told, as in TRL.
            return True, str(error)

    def _awaited(self, result: Any) -> Any:
        if inspect.isawaitable(result):
            return self._thread.submit(self._loop.run_until_complete, result).result()
        return result

    def _name_for(self, function: Callable[..., Any]) -> str:
        inner = getattr(function, "func", function)
        own = getattr(inner, "__name__", type(inner).__name__)
        name = re.sub(r"\W", "", own, flags=re.ASCII)[:40].lstrip("0123456789") or "reward"
        if keyword.iskeyword(name):
            name = "reward"
        taken = {*_TAKEN, TOOLS, *self._functions}
        candidates = [name, *(f"{name}_{number}" for number in range(2, 99))]
        return next(each for each in candidates if each not in taken)


def _scores_of(function: Callable[..., Any], result: Any) -> list[float | None]:
    """Its result as plain numbers, which the trainer can unpickle, and then checks."""
    misleads = isinstance(result, Mapping | AbstractSet | str | bytes) or hasattr(result, "columns")
    if misleads or not isinstance(result, Iterable):
        raise TypeError(
            f"{function!r} must return a list with a reward for each completion, "
            f"not {result!r:.200}"
        )
    scores = list(result)
    for each in scores:
        is_number = hasattr(each, "__float__") and not isinstance(each, str | bytes | complex)
        if not (is_number or each is None):
            raise TypeError(f"a reward of {function!r} must be a number or None, not {each!r:.200}")
    return [None if each is None else float(each) for each in scores]


def _relayed_tools(tools: Sequence[Tool], versions: Sequence[str]) -> str:
    lines = ["from intellect_node._relay import relayed_tool", f"{TOOLS} = ["]
    for tool, version in zip(tools, versions, strict=True):
        lines.append(f"    relayed_tool({schema_of(tool)!r}),  # {version}")
    return "\n".join([*lines, "]"])


def _version(function: Callable[..., Any]) -> str:
    found = fingerprint(function)
    return _VERSIONS.get(found, found[:12])
