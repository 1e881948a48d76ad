"""The three ways in which something outside the program can be wrong."""


class UserError(Exception):
    """A mistake that the user can put right. Commands print the message alone and exit with 2."""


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
