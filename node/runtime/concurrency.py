"""Small pieces that asyncio lacks."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")
_THREADS = min(4, os.cpu_count() or 1)


def loop_time() -> float:
    """The running loop's clock, in seconds. It is the monotonic one, except in the simulator."""
    return asyncio.get_running_loop().time()


class Condition:
    """Lets tasks wait for a condition on some state whose owner calls `notify` on each change."""

    def __init__(self) -> None:
        self.count = 0
        self._event = asyncio.Event()

    def notify(self) -> None:
        self.count += 1
        self._event.set()
        self._event = asyncio.Event()

    async def next(self, seconds: float | None, after: int | None = None) -> bool:
        """Whether there was a change in time, since now or since `count` was `after`."""
        seen = self.count if after is None else after
        return await self.until(lambda: self.count > seen, seconds)

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Whether the condition came true in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()
                return True
        return False


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first failure as itself, so that callers can catch it."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0]  # noqa: B904 (it keeps its own cause)


@asynccontextmanager
async def background(*work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `work` beside the block and cancel it afterwards. A failure of either ends both."""
    async with task_group() as group:
        tasks = [group.create_task(each) for each in work]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()


def in_daemon_thread(function: Callable[[], B]) -> asyncio.Future[B]:
    """For work that may take hours and cannot be cancelled. The process may end without it."""
    result: Future[B] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(result)


@asynccontextmanager
async def in_own_loop(manager: AbstractAsyncContextManager[B]) -> AsyncIterator[B]:
    """Holds `manager` open in another thread, where it goes on while this loop is held still."""
    entered: Future[B] = Future()
    left: Future[None] = Future()
    for each in (entered, left):
        each.set_running_or_notify_cancel()

    async def hold() -> None:
        async with manager as value:
            entered.set_result(value)
            await asyncio.wrap_future(left)

    ended = in_daemon_thread(lambda: asyncio.run(hold()))
    try:
        either: list[asyncio.Future[Any]] = [asyncio.wrap_future(entered), ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not entered.done():
            await ended
        yield entered.result()
    finally:
        left.set_result(None)
        await ended


async def map_in_threads(function: Callable[[A], B], items: Iterable[A]) -> AsyncIterator[B]:
    """The results in order. Only a few items are worked on, or held, at any time."""
    window: deque[asyncio.Future[B]] = deque()
    try:
        for item in items:
            window.append(asyncio.get_running_loop().run_in_executor(None, function, item))
            if len(window) > _THREADS:
                yield await window.popleft()
        while window:
            yield await window.popleft()
    finally:
        await asyncio.gather(*window, return_exceptions=True)  # Threads cannot be cancelled.
