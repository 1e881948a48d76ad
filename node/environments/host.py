"""The process that has loaded an environment. It forks for each group.

So a group starts in milliseconds, sees nothing of another, and can hang or crash by itself.
"""

import json
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from node.environments.env import EnvFactory, EnvFailed, EnvTraits, Row
from node.environments.kinds.classes import factory_of
from node.environments.kinds.python import PythonTool
from node.environments.worker import EnvWorker
from node.errors import UserError
from node.protocol.episodes import PYTHON, library_of
from node.protocol.tasks import ConformanceSuite
from node.rewards.imports import digests_of, imports_of
from node.rewards.plugins import Plugin, explain
from node.runtime.child.rpc import serve
from node.runtime.watchdog import patiently


class EnvHost:
    """A loaded environment. It sends its parent each fork's socket over that of `descriptor`."""

    def __init__(self, plugin: Plugin, options: str, descriptor: int) -> None:
        sys.dont_write_bytecode = True  # Python would miss an edit within the same second.
        self._name = plugin.name
        self._sockets = socket.socket(fileno=descriptor)
        with self._users_code():
            load = _loader_of(plugin)
            self._ours = {*sys.modules}
            self._factory = load(json.loads(options))

    def imports(self) -> ConformanceSuite:
        return imports_of(self._factory.code(), self._ours)

    def digests(self, modules: Collection[str]) -> dict[str, tuple[str, str]]:
        return digests_of(modules)

    def traits(self) -> EnvTraits:
        factory = self._factory
        with self._users_code():
            tools = factory.tools()
        return EnvTraits(
            tools,
            factory.has_reward,
            factory.speaks,
            factory.needs_own_rows,
            factory.instructions,
            factory.columns,
            factory.runs_only_here,
        )

    def rows(self, seed: int) -> list[Row]:
        with self._users_code():
            return [*self._factory.rows(seed)]

    def fork(self, timeout: float) -> None:
        """Start an `EnvWorker`."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that none is left to be waited for.
        parents, forks = socket.socketpair()
        # Our only other thread waits for the parent's end, and holds no lock.
        with parents, forks, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if os.fork():
                socket.send_fds(self._sockets, [b"."], [parents.fileno()])
                return
            try:
                parents.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                self._factory.after_fork()
                worker = EnvWorker(self._factory, timeout)
                serve(Connection(forks.detach()), worker, foreseen=(EnvFailed,))
            finally:
                os._exit(0)

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        try:
            with patiently():  # It may download its rows.
                yield
        except (Exception, SystemExit) as error:  # A user's code may raise anything.
            cause = str(error) if isinstance(error, UserError) else explain(error)
            raise UserError(f"cannot use the environment {self._name}: {cause}") from None


def _loader_of(plugin: Plugin) -> Callable[[Row], EnvFactory]:
    inner = plugin.name.partition(":")[2]
    match library_of(plugin.name):
        case "reasoning-gym":
            from node.environments.kinds.gym import Gym

            return lambda options: Gym(inner, options)
        case "textarena":
            from node.environments.kinds.arena import Arena

            return lambda options: Arena(inner, options)
        case "verifiers":
            from node.environments.kinds.verifiers.taskset import Verifiers

            return lambda options: Verifiers(inner, options)
    if plugin.target == PYTHON:
        return lambda _: PythonTool()
    return lambda options: factory_of(plugin, options)
