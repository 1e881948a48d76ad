"""`Child`, by which a parent calls its object, and which starts a new process after a failure."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Generic, TypeVar, TypeVarTuple, cast

from node.errors import UserError
from node.runtime.child.process import ChildProcess
from node.runtime.child.rpc import ChildFailed, ChildLost, MethodCall, Proxy
from node.runtime.child.turns import Turns
from node.runtime.watchdog import patiently

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The user's own settings come before these.
ENVIRONMENT = {
    # Threads that spin while they wait are ten times slower once another program takes a core.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Without huge pages, a tenth of a CPU's gradient goes to faults on its fresh activations.
    "THP_MEM_ALLOC_ENABLE": "1",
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
#: One failure may be bad luck, such as another program's need for memory.
START_TRIES = 3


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
        self.remote = cast(T, Proxy(self._call, ("target",)))
        self._start = MethodCall(("start",), (factory, arguments, nice))
        self._timeout = timeout
        self._restarts = restarts
        self._turns = Turns()
        self._closed = False
        self._failed_starts = 0
        environment = ENVIRONMENT | (SPINNING if spins else {}) | dict(os.environ)
        if repeats:
            environment["PYTHONHASHSEED"] = "0"
        self._new_process = partial(ChildProcess, environment, shares)
        self._process = self._new_process()

    def __enter__(self) -> "Child[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._process.dismiss("was stopped")
        with self._turns.take():
            self._process.close()

    @property
    def is_running(self) -> bool:
        return self._process.is_running

    @property
    def crash(self) -> str | None:
        """How its process has died or hung, until another takes its place."""
        return None if self.is_running else self._process.crash

    @property
    def lacks_room(self) -> bool:
        """See `node.runtime.watchdog.report_room`."""
        return self.is_running and self._process.vitals.lacks_room

    def restart(self) -> None:
        """End the process, without waiting. A call in progress fails, and the next starts anew.

        One that cannot restart is left as it is.
        """
        if self._restarts:
            self._process.dismiss("was restarted")

    def wait_until_ready(self) -> None:
        """Returns once the factory has."""
        with self._turns.take():
            self._set_up()

    def watched(self) -> AbstractContextManager[None]:
        """For awaiting what the child does between calls. If it hangs, `is_running` turns false."""
        return self._process.watched(None, is_patient=False)

    def as_guest(self, priority: int) -> T:
        """As `remote`, whose priority is 0. Its calls wait for all of a lower priority.

        A guest's error does not end a child that cannot restart.
        """
        return cast(T, Proxy(partial(self._call, priority=priority), ("target",)))

    def claim(self, priority: int) -> AbstractContextManager[None]:
        """Around a series of calls, between which no less urgent one is to come."""
        return self._turns.claim(priority)

    def _call(self, call: MethodCall, priority: int = 0) -> object:
        with self._turns.take(priority):
            self._set_up()
            return self._exchange(call, self._timeout, is_fatal=self._restarts or not priority)

    def _set_up(self) -> None:
        if self._restarts and not self._closed and not self.is_running:
            self._process.close()
            self._process = self._new_process()
        if self._closed:
            raise ChildLost("the compute process was stopped")
        if not self._process.is_ready:
            self._exchange(self._start, None)
            self._process.is_ready = True

    def _exchange(self, call: MethodCall, timeout: float | None, is_fatal: bool = True) -> object:
        # This process may itself be a child, which has not hung while it watches its own.
        with patiently(), self._process.watched(timeout, is_patient=self._timeout is not None):
            reply = self._process.exchange(call)
        has_started = self._process.vitals.has_started
        if has_started:
            self._failed_starts = 0
        if isinstance(reply.error, ChildFailed):
            if is_fatal:
                self._process.end(f"failed: {reply.error}")
            if has_started is False and not self._process.was_dismissed:
                self._failed_starts += 1
                if self._failed_starts >= START_TRIES:
                    raise CannotStart(reply.error)
        return reply.unwrap()
