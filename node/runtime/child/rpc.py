"""Calls of an object's methods from its parent process, for a `Child` and for a fork alike.

They are pickled over a private socket pair. Nothing that a peer sent is ever unpickled.
"""

import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, cast


class ChildFailed(Exception):
    """The child died, hung or raised something unforeseen. The next call restarts it."""


class ChildLost(ChildFailed):
    """It was killed, or stood still. The cause may be the machine, and not what it was given."""


class ChildTimedOut(ChildFailed):
    """A call has computed or slept for all of its `timeout`."""


class NoReply(Exception):
    """The other end has gone, or did not reply in time."""


class MethodCall(NamedTuple):
    """A request. `path` names the attributes that lead from the served object to the method."""

    path: tuple[str, ...]
    arguments: tuple[object, ...]


class MethodReply(NamedTuple):
    """What a method returned, or else what it raised."""

    result: object = None
    error: Exception | None = None

    def unwrap(self) -> object:
        if self.error:
            raise self.error
        return self.result


class Proxy:
    """Stands for a served object, or for one of its parts or methods. `send` makes each call."""

    def __init__(self, send: Callable[[MethodCall], object], path: tuple[str, ...] = ()) -> None:
        self.__send = send
        self.__path = path

    def __getattr__(self, name: str) -> "Proxy":
        return Proxy(self.__send, (*self.__path, name))

    def __call__(self, *arguments: object) -> object:
        return self.__send(MethodCall(self.__path, arguments))


def exchange(connection: Connection, call: MethodCall, timeout: float | None = None) -> MethodReply:
    """Make one call and wait for its reply. Raises `NoReply`."""
    with suppress(EOFError, OSError):
        connection.send(call)
        if timeout is None or connection.poll(timeout):
            return cast(MethodReply, connection.recv())
    raise NoReply


def serve(
    connection: Connection, target: object, foreseen: tuple[type[Exception], ...]
) -> NoReturn:
    """Answer calls on `target`, until the parent's end closes and `EOFError` is raised.

    The `foreseen` errors cross over as they are. Any other is logged, and becomes a `ChildFailed`.
    """
    while True:
        connection.send(_answer(connection.recv(), target, foreseen))


def _answer(call: MethodCall, target: Any, foreseen: tuple[type[Exception], ...]) -> MethodReply:
    try:
        method = reduce(getattr, call.path, target)
        return MethodReply(method(*call.arguments))
    except foreseen as error:
        return MethodReply(error=error)
    except Exception as error:
        with suppress(OSError):  # The log may be on a full disk.
            traceback.print_exc()
        cause = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        return MethodReply(error=ChildFailed(cause))
