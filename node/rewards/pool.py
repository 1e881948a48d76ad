"""The processes in which users' reward functions run, as their parent sees them."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from node.errors import UserError
from node.protocol.tasks import ConformanceSuite
from node.rewards.calling import Functions, RewardCall, RewardResult
from node.rewards.plugins import Plugin
from node.rewards.scores import RewardFailed
from node.runtime.child import Child, ChildFailed, ChildTimedOut

#: For one group, on a volunteer's machine.
PLUGIN_SECONDS = 120.0


class TimedOut(RewardFailed):
    """The reward functions took longer over one group than they may."""


class FunctionPool:
    """Processes that have each loaded these plug-ins. A call has one to itself, from any thread.

    `timeout` is the owner's `grading.timeout`. Without it, a call may take `PLUGIN_SECONDS`.
    """

    def __init__(self, plugins: tuple[Plugin, ...], timeout: float | None = None) -> None:
        self._plugins = plugins
        self._seconds = timeout or PLUGIN_SECONDS
        self._limit = f"grading.timeout = {timeout:g} s" if timeout else f"{PLUGIN_SECONDS:g} s"
        self._children: list[Child[Functions]] = []
        self._idle = queue.LifoQueue[Child[Functions]]()
        self._loading = threading.Lock()
        # Filled in from the first process. Each that starts or restarts later is held to it.
        self._files: dict[str, str] = {}
        self._has_loaded = False

    def close(self) -> None:
        for child in self._children:
            child.close()

    def call(self, call: RewardCall, names: Sequence[str], place: str) -> RewardResult:
        """Call the functions of these names. Raises `RewardFailed`, which names the `place`."""
        with self._functions(f"on {place}") as functions:
            return functions.call(call, names)

    def modules(self) -> dict[str, str]:
        """The digest of each local module that the plug-ins import."""
        with self._functions("while it was loaded") as functions:
            return functions.imports().modules

    @contextmanager
    def _functions(self, where: str) -> Iterator[Functions]:
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = Child(Functions, self._plugins, self._files, timeout=self._seconds)
            self._children.append(child)
        names = ", ".join(each.name for each in self._plugins)
        try:
            with self._loading:
                if not self._has_loaded:
                    self._files |= child.remote.files()
                    self._has_loaded = True
            yield child.remote
        except ChildTimedOut as error:
            raise TimedOut(f"the reward {names} ran past {self._limit}, {where}") from error
        except ChildFailed as error:
            raise RewardFailed(f"the reward {names} failed {where}: {error}") from error
        except RewardFailed as error:
            raise RewardFailed(f"the reward {error}, {where}") from error
        finally:
            self._idle.put(child)


def imports_in(plugins: Sequence[Plugin]) -> ConformanceSuite:
    """What these plug-ins import, by a process that has done nothing but load them."""
    try:
        with Child(Functions, tuple(plugins), timeout=PLUGIN_SECONDS) as child:
            return child.remote.imports()
    except ChildFailed as error:
        raise UserError(f"cannot load the plug-in {plugins[0].target}: {error}") from error
