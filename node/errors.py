"""The ways in which something outside the program can be wrong."""


class UserError(Exception):
    """A mistake that the user can put right. Commands print the message alone and exit with 2."""


class Declined(UserError):
    """This machine cannot work for a run. Its owner is told too, so the message has no path."""


class NoRoom(UserError):
    """The disk, or the share of it that the user allows, is full."""


class DiskFull(NoRoom):
    """The disk itself, or a quota on it. Room may be made while a daemon waits."""


class Refused(Exception):
    """A peer's input broke a rule. `reason` is a short fixed name that scripts may match on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class Unavailable(Exception):
    """No peer could give what was asked for. Asking again later may work."""


class Busy(Unavailable):
    """A peer is well, but has no room for this request just now."""


class GaveUp(Exception):
    """A command cannot get what it came for. Commands print the message alone and exit with 1."""


def cause_of(error: BaseException) -> str:
    """Never empty, as the text of a `TimeoutError` or a `MemoryError` is."""
    return str(error).strip() or type(error).__name__
