"""A virtual clock, and processes that wait on it. The same inputs give the same run."""

import heapq
import itertools
from collections.abc import Callable, Generator
from functools import partial
from typing import TypeVar

Action = Callable[[], object]
T = TypeVar("T")


class Signal:
    """Something for processes to wait for."""

    def __init__(self) -> None:
        self.waiting: list[Action] = []


#: A generator that yields the seconds to sleep for, or a signal to wait for.
Process = Generator[float | Signal, None, T]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._queue: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action))

    def start(self, process: Process[T]) -> Process[T]:
        """Closing what this returns ends the process."""

        def resume() -> None:
            match next(process, None):
                case Signal() as signal:
                    signal.waiting.append(resume)
                case float() | int() as seconds:
                    self.after(seconds, resume)

        self.after(0.0, resume)
        return process

    def notify(self, signal: Signal) -> None:
        waiting, signal.waiting = signal.waiting, []
        for action in waiting:
            self.after(0.0, action)

    def sooner_of(self, signal: Signal, seconds: float) -> Signal:
        """To wait for the signal, but for no longer than this."""
        either = Signal()
        notify = partial(self.notify, either)
        signal.waiting.append(notify)
        self.after(seconds, notify)
        return either

    def run(self, until: Callable[[], bool]) -> None:
        while self._queue and not until():
            self.now, _, action = heapq.heappop(self._queue)
            action()
