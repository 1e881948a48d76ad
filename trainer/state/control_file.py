"""The file in which a running trainer tells its owner's commands where to reach it."""

import msgspec

CONTROL_FILE = "control.json"


class ControlFile(msgspec.Struct):
    url: str
    token: str
    version: int = 1
