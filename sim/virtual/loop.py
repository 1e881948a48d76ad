"""An asyncio loop on a virtual clock. Whenever nothing is ready, time jumps to the next timer.

Production code runs on it unchanged, as long as it asks the loop for the time. What that code would
give to a thread runs at once, and its result comes after the seconds that it says it has `spent`.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple, cast

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Deadlock(Exception):
    """Every task waits for another, and no timer is set."""


class _Clock:
    """Stands in for the loop's selector: to wait for a socket is to let the time pass."""

    def __init__(self) -> None:
        self.now = 0.0

    def select(self, timeout: float | None) -> None:
        if timeout is None:
            raise Deadlock(f"nothing is left to happen after {self.now:g} s")
        self.now += timeout


class VirtualLoop(asyncio.BaseEventLoop):
    """It has no sockets, threads or processes, so the same program always runs the same way."""

    def __init__(self) -> None:
        super().__init__()
        self._selector = _Clock()
        # A simulated year is too large a number for a nanosecond to be added to it.
        self._clock_resolution = 1e-6
        self.spent = 0.0

    def time(self) -> float:
        return self._selector.now

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, **options: Any
    ) -> asyncio.TimerHandle:
        """asyncio runs a timer early by up to the clock's resolution, so the clock catches up.

        Otherwise two tasks that each sleep for the rest could keep it still for ever.
        """

        def on_time() -> None:
            self._selector.now = max(self._selector.now, when)
            callback(*args)

        return super().call_at(when, on_time, **options)

    def run_in_executor(
        self, executor: Any, func: Callable[[*Arguments], T], *args: *Arguments
    ) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self.create_future()
        self.spent = 0.0
        try:
            result = func(*args)
        except Exception as error:
            self.call_later(self.spent, _settle, future, future.set_exception, error)
        else:
            self.call_later(self.spent, _settle, future, future.set_result, result)
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """A callback that raises ends the simulation. A real loop would only log it."""
        if "handle" in context:
            raise context["exception"]

    def _process_events(self, events: None) -> None:
        """There are no sockets to have any."""

    def _write_to_self(self) -> None:
        """There is no other thread to wake the loop."""


def spend(seconds: float) -> None:
    """Say how long the blocking work takes that is being run in the place of a thread."""
    cast(VirtualLoop, asyncio.get_running_loop()).spent += seconds


def run_virtually(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


def _settle(future: asyncio.Future[Any], settle: Callable[[Any], None], outcome: object) -> None:
    if not future.cancelled():
        settle(outcome)
