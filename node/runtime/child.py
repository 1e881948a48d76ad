"""An object that lives in a process of its own, which may be killed without harm to its owner.

Calls are pickled over a private socket pair. Nothing that a peer sent is ever unpickled.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from functools import reduce
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar, TypeVarTuple, cast

from node.errors import Refused, Unavailable, UserError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The user's own settings come before these.
_ENVIRONMENT = {
    # Threads that spin while they wait are ten times slower once another program takes a core.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Libraries would otherwise draw progress bars over our output, or phone home.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}


class ChildFailed(Exception):
    """The child died, ran out of time or raised something unforeseen. The next call restarts it."""


class Child(Generic[T]):
    """Runs `factory(*arguments)` in a new interpreter, which imports the factory by its name.

    The methods of `remote` block, and run one at a time. The child ends when its parent does. One
    whose state cannot be made again from its arguments needs `restarts=False`.
    """

    def __init__(
        self,
        factory: Callable[[*Arguments], T],
        *arguments: *Arguments,
        timeout: float | None = None,
        nice: int = 0,
        restarts: bool = True,
    ) -> None:
        self.remote = cast(T, _Proxy(self._call, ()))
        self._setup = (factory, arguments, nice)
        self._timeout = timeout
        self._restarts = restarts
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def __enter__(self) -> "Child[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._kill()
        with self._lock:
            self._kill()
            self._connection.close()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def restart(self) -> None:
        """End the process. The next call starts another."""
        with self._lock:
            self._kill()

    def wait_until_ready(self) -> None:
        """Returns once the factory has."""
        with self._lock:
            self._set_up()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                env=_ENVIRONMENT | dict(os.environ),
            )
        self._connection = Connection(ours.detach())
        self._ready = False

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()

    def _call(self, path: tuple[str, ...], arguments: tuple[object, ...]) -> object:
        with self._lock:
            self._set_up()
            return self._exchange((path, arguments), self._timeout)

    def _set_up(self) -> None:
        if self._closed:
            raise ChildFailed("the compute process was stopped")
        if self._restarts and not self.is_running:
            self._kill()
            self._connection.close()
            self._start()
        if not self._ready:
            self._exchange(self._setup, None)
            self._ready = True

    def _exchange(self, request: object, timeout: float | None) -> object:
        try:
            self._connection.send(request)
            if not self._connection.poll(timeout):
                raise ChildFailed(f"the compute process gave no answer in {timeout:g} s")
            error, result = self._connection.recv()
            if error:
                raise error
        except (EOFError, ConnectionError):
            self._kill()
            code = self._process.returncode
            cause = "was killed, perhaps for lack of memory" if code == -9 else f"exited ({code})"
            raise ChildFailed(f"the compute process {cause}") from None
        except ChildFailed:
            self._kill()
            raise
        return result


class _Proxy:
    """Stands for the child's object, or for one of its parts or methods."""

    def __init__(self, call: Callable[..., object], path: tuple[str, ...]) -> None:
        self.__call = call
        self.__path = path

    def __getattr__(self, name: str) -> "_Proxy":
        return _Proxy(self.__call, (*self.__path, name))

    def __call__(self, *arguments: object) -> object:
        return self.__call(self.__path, arguments)


def _serve(connection: Connection) -> None:
    target: Any = None
    while True:
        request = connection.recv()
        try:
            if target is None:
                factory, arguments, nice = request
                os.nice(nice)
                target, result = _build(factory, arguments), None
            else:
                path, arguments = request
                result = reduce(getattr, path, target)(*arguments)
            reply: tuple[Exception | None, object] = (None, result)
        except (UserError, Refused, Unavailable) as error:
            reply = (error, None)
        except Exception as error:
            traceback.print_exc()
            reply = (ChildFailed(f"{type(error).__name__}: {error}"), None)
        connection.send(reply)


def _build(factory: Callable[..., object], arguments: tuple[object, ...]) -> object:
    # Importing torch makes a million lasting objects, which the collector would walk many times.
    gc.disable()
    try:
        return factory(*arguments)
    finally:
        gc.freeze()
        gc.enable()


def _exit_with_parent() -> None:
    os.read(0, 1)  # Returns only once the parent's end is closed, as it is even by kill -9.
    os._exit(0)


if __name__ == "__main__":
    # Under its own name, so that the parent can unpickle `ChildFailed`.
    from node.runtime import child

    # These reach a whole process group, and the parent may need the child in order to stop well.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        child._serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)
