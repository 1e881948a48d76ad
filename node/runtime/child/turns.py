"""Whose call a child answers next."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """A lock that goes to the lowest `priority` that has a claim on it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._claims: list[int] = []
        self._is_taken = False

    @contextmanager
    def claim(self, priority: int) -> Iterator[None]:
        """Within this, nobody less urgent gets a turn. It never waits."""
        with self._changed:
            self._claims.append(priority)
        try:
            yield
        finally:
            with self._changed:
                self._claims.remove(priority)
                self._changed.notify_all()

    @contextmanager
    def take(self, priority: int = 0) -> Iterator[None]:
        with self.claim(priority):
            with self._changed:
                self._changed.wait_for(lambda: not self._is_taken and priority == min(self._claims))
                self._is_taken = True
            try:
                yield
            finally:
                self._is_taken = False
