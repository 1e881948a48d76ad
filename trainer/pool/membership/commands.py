"""What the owner has ordered, of the whole run and of single members. No I/O."""

from typing import Literal

from node.protocol.fields import short
from node.protocol.run import MAX_CALLED

Command = Literal["restart", "send-log"]


class Commands:
    """Holds a member's commands until its next heartbeat."""

    def __init__(self) -> None:
        self.is_paused = False
        self.is_stopping = False
        self._waiting: dict[str, set[Command]] = {}

    def give(self, key: str, command: Command) -> None:
        self._waiting.setdefault(key, set()).add(command)

    def take(self, key: str) -> tuple[Command, ...]:
        """For the reply to this key's heartbeat."""
        return tuple(self._waiting.pop(key, ()))

    @property
    def called(self) -> tuple[str, ...]:
        """For the head: the starts of the keys that should send a heartbeat now."""
        return tuple(map(short, self._waiting))[:MAX_CALLED]
