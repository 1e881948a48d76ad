"""The process of a child, as its parent starts, watches and ends it."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import psutil

from node.runtime import watchdog
from node.runtime.child.family import family
from node.runtime.child.rpc import (
    ChildFailed,
    ChildLost,
    ChildTimedOut,
    MethodCall,
    MethodReply,
    NoReply,
    exchange,
)
from node.runtime.scratch import clear_leftovers

# These reach a whole process group, and the parent may need the child in order to stop well.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A killed process may take a while to give back a GPU, and for ever if a driver has hung.
_EXIT_SECONDS = 60.0

log = logging.getLogger(__name__)


class ChildProcess:
    """One life of a child. Any thread may `end` it, which wakes the one that is in `exchange`."""

    def __init__(self, environment: dict[str, str], shares: Sequence[int]) -> None:
        self.is_ready = False
        #: Whether its parent ended it for a reason of its own, before anything else did.
        self.was_dismissed = False
        #: How it died or hung, if it has.
        self.crash: str | None = None
        self._cause: str | None = None
        self._ending = threading.Lock()
        self._failure: type[ChildFailed] = ChildLost
        self._socket, theirs = socket.socketpair()
        with theirs, watchdog.new_vitals() as (self.vitals, vitals), _holding_back_stops():
            self._popen = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "node.runtime.child",
                    str(theirs.fileno()),
                    str(vitals),
                ],
                pass_fds=[theirs.fileno(), vitals, *shares],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                env=environment,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))
        family.add(self)

    @property
    def is_running(self) -> bool:
        if self._cause is None and self._popen.poll() is not None:
            self._note_death(self._popen.returncode)
        return self._cause is None

    def dismiss(self, cause: str) -> None:
        """End it, although it has done nothing wrong."""
        if self.is_running:
            self.was_dismissed = True
        self.end(cause)

    def end(self, cause: str, failure: type[ChildFailed] = ChildLost) -> None:
        self._set_cause(cause, failure)
        self._popen.kill()
        self._hang_up()

    def _set_cause(self, cause: str, failure: type[ChildFailed]) -> bool:
        """Returns whether it was the first."""
        with self._ending:
            if self._cause is not None:
                return False
            self._failure = failure
            self._cause = cause
            return True

    def _note_death(self, code: int | None) -> None:
        if code == -signal.SIGKILL:
            self._note_crash("was killed, perhaps for lack of memory", ChildLost)
        else:
            self._note_crash(f"exited ({code})", ChildFailed)

    def _note_crash(self, cause: str, failure: type[ChildFailed]) -> None:
        if self._set_cause(cause, failure):
            self.crash = cause
            family.note_crash(cause)
            log.warning("a child process (%d) %s", self._popen.pid, cause)
        self.end(cause)

    def close(self) -> None:
        """Returns once its memory is free."""
        self.dismiss("was stopped")
        self._reap()
        self._connection.close()
        self._socket.close()
        if self._popen.stdin:
            self._popen.stdin.close()
        clear_leftovers()

    def exchange(self, call: MethodCall) -> MethodReply:
        """If the process ends meanwhile, the reply is an error that says why."""
        try:
            return exchange(self._connection, call)
        except NoReply:
            if self._cause is None:
                self._popen.kill()
                self._note_death(self._reap())
            return MethodReply(error=self._failure(f"the compute process {self._cause}"))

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
        dog: watchdog.Watchdog | None = None
        last: watchdog.Look | None = None
        watched = 0.0
        while not done.wait(watchdog.LOOK_SECONDS):
            if not self.is_running:
                self._hang_up()
                return
            look = watchdog.look_at(self._popen.pid, self.vitals)
            is_asleep = not (look.is_awake or look.is_stopped)
            computed = max(0.0, look.cpu - last.cpu) if last else 0.0
            last = look
            watched += watchdog.LOOK_SECONDS if is_asleep else min(computed, watchdog.LOOK_SECONDS)
            if timeout is not None and watched >= timeout:
                self.end(f"gave no answer in {timeout:g} s", ChildTimedOut)
                return
            dog = dog or watchdog.Watchdog(look, is_patient)
            hang = dog.hang(look)
            if hang and not done.is_set():
                # What hangs may be a child of its own, which would go on holding a GPU.
                descendants = watchdog.family_of(self._popen.pid)[1:]
                self._note_crash(f"{hang}, so it was ended as hung", ChildLost)
                for process in descendants:
                    with suppress(psutil.Error):
                        process.kill()

    def _hang_up(self) -> None:
        """Its end stays open after it has gone, if a process that it forked is still there."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _reap(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(_EXIT_SECONDS)
        return self._popen.returncode


@contextmanager
def _holding_back_stops() -> Iterator[None]:
    """A child inherits this, so that Ctrl-C cannot end it before it has come to ignore that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
