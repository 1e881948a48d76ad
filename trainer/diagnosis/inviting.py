"""The remedy that is one more machine."""

from msgspec.structs import replace

from node import commands
from node.protocol.diagnosis import Diagnosis


def inviting(diagnosis: Diagnosis, certify: bool = False) -> Diagnosis:
    """Adds the way to let a friend in, after a remedy that ends with a colon."""
    if commands.invocation.is_open:
        return replace(diagnosis, command=commands.invite(certify))
    return replace(diagnosis, remedy=f"{diagnosis.remedy} start the run with friends=True.")
