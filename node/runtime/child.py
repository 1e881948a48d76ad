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
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial, reduce
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar, TypeVarTuple, cast

import psutil

from node.errors import Refused, Unavailable, UserError
from node.runtime import watchdog
from node.runtime.scratch import clear_leftovers
from node.runtime.watchdog import join_vitals, new_vitals, patiently

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The user's own settings come before these.
ENVIRONMENT = {
    # Threads that spin while they wait are ten times slower once another program takes a core.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Libraries would otherwise draw progress bars over our output, or phone home.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
#: For a child that mostly generates, on Linux. `node.engines.threads` makes this safe.
SPINNING = {
    "GOMP_SPINCOUNT": "100000",
    # The most that glibc would reach by itself. Below them, each token's logits get fresh pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
# A killed process may take a while to give back a GPU, and for ever if a driver has hung.
_EXIT_SECONDS = 60.0
#: One failure may be bad luck, such as another program's need for memory.
START_TRIES = 3
_STOPPED, _RESTARTED = "was stopped", "was restarted"
# These reach a whole process group, and the parent may need the child in order to stop well.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ChildFailed(Exception):
    """The child died, hung or raised something unforeseen. The next call restarts it."""


class ChildLost(ChildFailed):
    """It was killed, or stood still. The cause may be the machine, and not what it was given."""


class ChildTimedOut(ChildFailed):
    """A call has computed or slept for all of its `timeout`."""


class CannotStart(UserError):
    """An engine has failed to start `START_TRIES` times in a row."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"the engine failed to start {START_TRIES} times: {cause}")


class Child(Generic[T]):
    """Runs `factory(*arguments)` in a new interpreter, which imports the factory by its name.

    The methods of `remote` block, and run one at a time. The child ends when its parent does, and
    when `node.runtime.watchdog` finds that it has hung. Code that makes no reports to that, such as
    a user's, needs a `timeout` for each call, in which waiting for a core does not count. A child
    whose state cannot be made again from its arguments needs `restarts=False`. It inherits the
    descriptors that it `shares`. If it `repeats`, its sets have the same order on every machine.
    """

    def __init__(
        self,
        factory: Callable[[*Arguments], T],
        *arguments: *Arguments,
        timeout: float | None = None,
        nice: int = 0,
        restarts: bool = True,
        spins: bool = False,
        shares: Sequence[int] = (),
        repeats: bool = False,
    ) -> None:
        self.remote = cast(T, _Proxy(self._call, ()))
        self._setup = (factory, arguments, nice)
        self._timeout = timeout
        self._restarts = restarts
        self._lock = threading.Lock()
        self._closed = False
        self._failed_starts = 0
        usual, fixed = SPINNING if spins else {}, {"PYTHONHASHSEED": "0"} if repeats else {}
        environment = ENVIRONMENT | usual | dict(os.environ) | fixed
        self._new_process = partial(_Process, environment, shares)
        self._process = self._new_process()

    def __enter__(self) -> "Child[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._process.end(_STOPPED)
        with self._lock:
            self._process.close()

    @property
    def is_running(self) -> bool:
        return self._process.is_running

    @property
    def lacks_room(self) -> bool:
        """See `node.runtime.watchdog.report_room`."""
        return self.is_running and self._process.vitals.lacks_room

    def restart(self) -> None:
        """End the process, without waiting. A call in progress fails, and the next starts anew."""
        self._process.end(_RESTARTED)

    def wait_until_ready(self) -> None:
        """Returns once the factory has."""
        with self._lock:
            self._set_up()

    def watched(self) -> AbstractContextManager[None]:
        """For awaiting what the child does between calls. If it hangs, `is_running` turns false."""
        return self._process.watched(None, is_patient=False)

    def _call(self, path: tuple[str, ...], arguments: tuple[object, ...]) -> object:
        with self._lock:
            self._set_up()
            return self._exchange((path, arguments), self._timeout)

    def _set_up(self) -> None:
        if self._restarts and not self._closed and not self.is_running:
            self._process.close()
            self._process = self._new_process()
        if self._closed:
            raise ChildLost("the compute process was stopped")
        if not self._process.is_ready:
            self._exchange(self._setup, None)
            self._process.is_ready = True

    def _exchange(self, request: object, timeout: float | None) -> object:
        # This process may itself be a child, which has not hung while it watches its own.
        with patiently(), self._process.watched(timeout, is_patient=self._timeout is not None):
            error, result = self._process.exchange(request)
        has_started = self._process.vitals.has_started
        if has_started:
            self._failed_starts = 0
        if isinstance(error, ChildFailed):
            self._process.end(f"failed: {error}")
            if has_started is False and self._process.is_at_fault:
                self._failed_starts += 1
                if self._failed_starts >= START_TRIES:
                    raise CannotStart(error)
        if error:
            raise error
        return result


class _Process:
    """One life of a child. Any thread may `end` it, which wakes the one that is in `exchange`."""

    def __init__(self, environment: dict[str, str], shares: Sequence[int]) -> None:
        self.is_ready = False
        self._cause: str | None = None
        self._failure: type[ChildFailed] = ChildLost
        self._socket, theirs = socket.socketpair()
        with theirs, new_vitals() as (self.vitals, vitals), _holding_back_stops():
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(vitals)],
                pass_fds=[theirs.fileno(), vitals, *shares],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                env=environment,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))

    @property
    def is_running(self) -> bool:
        return self._cause is None and self._popen.poll() is None

    @property
    def is_at_fault(self) -> bool:
        return self._cause not in (_STOPPED, _RESTARTED)

    def end(self, cause: str, failure: type[ChildFailed] = ChildLost) -> None:
        if self._cause is None:
            self._failure, self._cause = failure, cause
        self._popen.kill()
        self._hang_up()

    def close(self) -> None:
        """Returns once its memory is free."""
        self.end(_STOPPED)
        self._reap()
        self._connection.close()
        self._socket.close()
        if self._popen.stdin:
            self._popen.stdin.close()
        clear_leftovers()

    def exchange(self, request: object) -> tuple[Exception | None, object]:
        try:
            self._connection.send(request)
            return cast(tuple[Exception | None, object], self._connection.recv())
        except (EOFError, OSError):
            if self._cause is None:
                self._popen.kill()
                code = self._reap()
                if code == -signal.SIGKILL:
                    self.end("was killed, perhaps for lack of memory")
                else:
                    self.end(f"exited ({code})", ChildFailed)
            return self._failure(f"the compute process {self._cause}"), None

    @contextmanager
    def watched(self, timeout: float | None, is_patient: bool) -> Iterator[None]:
        # In a thread, because sending to a stopped child blocks just as waiting for it does.
        done = threading.Event()
        threading.Thread(target=self._watch, args=(done, timeout, is_patient), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _watch(self, done: threading.Event, timeout: float | None, is_patient: bool) -> None:
        dog, last, watched = None, None, 0.0
        while not done.wait(watchdog.LOOK_SECONDS):
            if not self.is_running:
                return self._hang_up()
            look = watchdog.look_at(self._popen.pid, self.vitals)
            is_asleep = not (look.is_awake or look.is_stopped)
            computed, last = max(0.0, look.cpu - (last or look).cpu), look
            watched += watchdog.LOOK_SECONDS if is_asleep else min(computed, watchdog.LOOK_SECONDS)
            if timeout is not None and watched >= timeout:
                return self.end(f"gave no answer in {timeout:g} s", ChildTimedOut)
            dog = dog or watchdog.Watchdog(look, is_patient)
            hang = dog.hang(look)
            if hang and not done.is_set():
                # What hangs may be a child of its own, which would go on holding a GPU.
                descendants = watchdog.family_of(self._popen.pid)[1:]
                self.end(f"{hang}, so it was ended as hung")
                for process in descendants:
                    with suppress(psutil.Error):
                        process.kill()
        return None

    def _hang_up(self) -> None:
        """Its end stays open after it has gone, if a process that it forked is still there."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _reap(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(_EXIT_SECONDS)
        return self._popen.returncode


class _Proxy:
    """Stands for the child's object, or for one of its parts or methods."""

    def __init__(self, call: Callable[..., object], path: tuple[str, ...]) -> None:
        self.__call = call
        self.__path = path

    def __getattr__(self, name: str) -> "_Proxy":
        return _Proxy(self.__call, (*self.__path, name))

    def __call__(self, *arguments: object) -> object:
        return self.__call(self.__path, arguments)


@contextmanager
def _holding_back_stops() -> Iterator[None]:
    """A child inherits this, so that Ctrl-C cannot end it before it has come to ignore that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
            with suppress(OSError):  # The log may be on a full disk.
                traceback.print_exc()
            reply = (ChildFailed(f"{type(error).__name__}: {error}".removesuffix(": ")), None)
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

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    join_vitals(int(sys.argv[2]))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        child._serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)
