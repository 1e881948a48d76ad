"""The file in which a running trainer tells its owner's commands where to reach it."""

from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

CONTROL_FILE = "control.json"


class ControlFile(msgspec.Struct):
    """Where a running trainer takes commands, and the token that it asks for."""

    IF_DAMAGED: ClassVar[str] = "stop the trainer with Ctrl-C and start it, which writes it anew"

    url: Annotated[str, Meta(pattern=r"\Ahttp://127\.0\.0\.1:[0-9]{1,5}\Z")]
    token: Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
    version: int = 1
