"""Requests for work that the owner holds open. Each is woken alone, when there is work for it."""

import asyncio
from typing import Generic, TypeVar

from node.protocol.envelope import R, Signed
from trainer.pool.requests import REQUEST_SECONDS

T = TypeVar("T")

# For so long after its answer, the same request gets the same one through a second relay.
_REMEMBERED_SECONDS = 120.0


class LongPolls(Generic[T]):
    """The open requests, one for each key. An answer is None if no work has come in time."""

    def __init__(self) -> None:
        self._requests: dict[str, tuple[str, asyncio.Future[T | None]]] = {}

    def has(self, request: Signed[R]) -> bool:
        return self._requests.get(request.signer, ("",))[0] == request.digest

    def hold(self, request: Signed[R]) -> None:
        key, loop = request.signer, asyncio.get_running_loop()
        self.answer(key, None)
        future: asyncio.Future[T | None] = loop.create_future()
        self._requests[key] = (request.digest, future)
        # It is not cancelled with its caller: the work may be on its way through another relay.
        timer = loop.call_later(REQUEST_SECONDS, _settle, future, None)
        future.add_done_callback(lambda _: timer.cancel())
        loop.call_later(_REMEMBERED_SECONDS, self.forget, key, request.digest)

    async def wait(self, key: str) -> T | None:
        return await asyncio.shield(self._requests[key][1])

    def answer(self, key: str, work: T | None) -> None:
        if held := self._requests.get(key):
            _settle(held[1], work)

    def forget(self, key: str, digest: str) -> None:
        if self._requests.get(key, ("",))[0] == digest:
            del self._requests[key]


def _settle(future: asyncio.Future[T | None], work: T | None) -> None:
    if not future.done():
        future.set_result(work)
