"""The processes in which environments run, as their parent sees them."""

import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from node.environments.env import EnvResponse
from node.environments.launch import start_host
from node.environments.replies import ModelReply
from node.errors import UserError
from node.protocol.episodes import Episode, Outcome, runs_code
from node.rewards.capabilities import Capabilities
from node.rewards.plugins import Plugin
from node.runtime.child import Child, ChildFailed

if TYPE_CHECKING:
    from node.environments.host import EnvHost

# A run has one for each of its sources.
_MAX_HOSTS = 32
# A fork ends itself at its time limit. Its parent waits this much longer.
_GRACE_SECONDS = 10.0
# With more sandboxes than cores, each call would come nearer to its time limit.
_SANDBOXES = threading.Semaphore(max(1, min(8, os.cpu_count() or 1)))


class EnvironmentFailed(Exception):
    """It hung, crashed, raised or gave too much. That costs the group, and nothing else."""


class Environment:
    """One environment with its options. `host` answers questions about it."""

    def __init__(self, plugin: Plugin, options: str) -> None:
        self._sockets, self._theirs = socket.socketpair()
        shared = self._theirs.fileno()
        self._child = Child(start_host, plugin, options, shared, shares=[shared], repeats=True)
        self._lock = threading.Lock()
        self.host: EnvHost = self._child.remote

    def close(self) -> None:
        self._child.close()
        self._sockets.close()
        self._theirs.close()

    def open(self, episode: Episode) -> "Session":
        """Any thread may call this."""
        try:
            with self._lock:
                self.host.fork()
                _, (descriptor,), _, _ = socket.recv_fds(self._sockets, 1, 1)
        except (ChildFailed, UserError) as error:
            raise EnvironmentFailed(f"it could not be started: {error}") from error
        return Session(Connection(descriptor), episode)


class Environments:
    """Those that a node has been allowed. Each is started when it is first needed."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._started: dict[tuple[str, str], Environment] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for each in self._started.values():
            each.close()

    def open(self, episode: Episode) -> "Session":
        with self._lock:
            key = (episode.environment, episode.options)
            if key not in self._started:
                plugin = self._capabilities.environment(episode.environment)
                if not plugin:
                    raise EnvironmentFailed("this node does not have it")
                if len(self._started) == _MAX_HOSTS:
                    raise EnvironmentFailed(f"the run has more than {_MAX_HOSTS} environments")
                self._started[key] = Environment(plugin, episode.options)
        return self._started[key].open(episode)


class Session:
    """The games of one group, by sample. Every method may raise `EnvironmentFailed`."""

    def __init__(self, connection: Connection, episode: Episode) -> None:
        self._connection = connection
        self._episode = episode
        is_sandboxed = runs_code(episode.environment)
        self._turn: AbstractContextManager[Any] = _SANDBOXES if is_sandboxed else nullcontext()

    def close(self) -> None:
        self._connection.close()

    def begin(self, samples: int, seed: int) -> list[str]:
        return self._call("begin", [(n, seed, self._episode.row) for n in range(samples)])

    def answer(self, replies: Mapping[int, ModelReply]) -> list[EnvResponse | None]:
        return self._call("answer", [*replies.items()])

    def end(self, samples: Sequence[int]) -> list[Outcome]:
        return self._call("end", [(sample,) for sample in samples]) if samples else []

    def _call(self, method: str, calls: Sequence[tuple[object, ...]]) -> list[Any]:
        limit, reply = self._episode.timeout, None
        with self._turn, suppress(EOFError, OSError):
            started = time.monotonic()
            self._connection.send((method, limit, calls))
            if self._connection.poll(limit * len(calls) + _GRACE_SECONDS):
                reply = self._connection.recv()
        if reply is None:
            is_late = time.monotonic() - started >= limit
            raise EnvironmentFailed(
                f"it gave no answer in {limit:g} s" if is_late else "it crashed"
            )
        if reply[0]:
            raise EnvironmentFailed(reply[0])
        return list(reply[1])


def opened(plugin: Plugin, options: str) -> AbstractContextManager[Environment]:
    return closing(Environment(plugin, options))
