"""The members that are waiting for work, in the order in which they first asked. No I/O."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

#: The owner holds a request for work this long, and then answers that there is none. Members take
#: a relay for deaf if this is above `node.net.rpc_queue.POLL_SECONDS`.
REQUEST_SECONDS = 15.0


class Requests(Generic[T]):
    """The queue of open requests. A member that asks again soon after a no keeps its place."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._waiting: dict[str, tuple[T, float]] = {}

    def add(self, key: str, request: T) -> None:
        self._waiting[key] = (request, self._clock() + REQUEST_SECONDS)

    def remove(self, key: str) -> None:
        self._waiting.pop(key, None)

    def open(self) -> dict[str, T]:
        now = self._clock()
        self._waiting = {k: v for k, v in self._waiting.items() if now < v[1] + REQUEST_SECONDS}
        return {key: request for key, (request, until) in self._waiting.items() if now < until}
