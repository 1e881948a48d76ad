"""The processes in which environments run, as their parent sees them."""

import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, cast

from node.environments.env import EnvFailed, EnvResponse
from node.environments.launch import start_host
from node.environments.replies import ModelReply
from node.errors import UserError
from node.protocol.episodes import Episode, Outcome, runs_code
from node.rewards.capabilities import Capabilities
from node.rewards.plugins import Plugin
from node.runtime.child import Child, ChildFailed
from node.runtime.child.rpc import MethodCall, NoReply, Proxy, exchange

if TYPE_CHECKING:
    from node.environments.host import EnvHost
    from node.environments.worker import EnvWorker

# A run has one for each of its sources.
_MAX_HOSTS = 32
# A fork ends itself at its time limit. Its parent waits this much longer.
_GRACE_SECONDS = 10.0
# With more sandboxes than cores, each call would come nearer to its time limit.
_SANDBOXES = threading.Semaphore(max(1, min(8, os.cpu_count() or 1)))


class EnvHostProcess:
    """The process that has loaded one environment with its options. `host` answers questions."""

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

    def fork(self, episode: Episode) -> "EnvWorkerProcess":
        """Start the process for one group. Any thread may call this."""
        try:
            with self._lock:
                self.host.fork(episode.timeout)
                _, (descriptor,), _, _ = socket.recv_fds(self._sockets, 1, 1)
        except (ChildFailed, UserError) as error:
            raise EnvFailed(f"it could not be started: {error}") from error
        return EnvWorkerProcess(Connection(descriptor), episode)


class EnvHosts:
    """The hosts of the environments that a node is allowed. Each starts when it is first needed."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._started: dict[tuple[str, str], EnvHostProcess] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for each in self._started.values():
            each.close()

    def fork(self, episode: Episode) -> "EnvWorkerProcess":
        with self._lock:
            key = (episode.environment, episode.options)
            if key not in self._started:
                plugin = self._capabilities.environment(episode.environment)
                if not plugin:
                    raise EnvFailed("this node does not have it")
                if len(self._started) == _MAX_HOSTS:
                    raise EnvFailed(f"the run has more than {_MAX_HOSTS} environments")
                self._started[key] = EnvHostProcess(plugin, episode.options)
        return self._started[key].fork(episode)


class EnvWorkerProcess:
    """The fork that has one group's `EnvWorker`. Every method may raise `EnvFailed`."""

    def __init__(self, connection: Connection, episode: Episode) -> None:
        self._connection = connection
        self._episode = episode
        is_sandboxed = runs_code(episode.environment)
        self._turn: AbstractContextManager[Any] = _SANDBOXES if is_sandboxed else nullcontext()

    def close(self) -> None:
        self._connection.close()

    def begin(self, samples: int, seed: int) -> list[str]:
        return self._remote(samples).begin(samples, seed, self._episode.row)

    def answer(self, replies: Mapping[int, ModelReply]) -> list[EnvResponse | None]:
        return self._remote(len(replies)).answer(replies)

    def end(self, samples: Sequence[int]) -> list[Outcome]:
        return self._remote(len(samples)).end(samples) if samples else []

    def _remote(self, samples: int) -> "EnvWorker":
        """The worker, for a call in which each of so many samples may take its time limit."""
        patience = samples * self._episode.timeout + _GRACE_SECONDS
        return cast("EnvWorker", Proxy(partial(self._call, patience)))

    def _call(self, patience: float, call: MethodCall) -> object:
        limit = self._episode.timeout
        with self._turn:
            started = time.monotonic()
            try:
                return exchange(self._connection, call, patience).unwrap()
            except ChildFailed as error:
                raise EnvFailed(str(error)) from error
            except NoReply:
                is_late = time.monotonic() - started >= limit
                cause = f"it gave no answer in {limit:g} s" if is_late else "it crashed"
                raise EnvFailed(cause) from None
