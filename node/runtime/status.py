"""What a daemon is doing, kept in its home for `intellect-node status` to read."""

import asyncio
import logging
import time
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from node.protocol.pool import Receipt, Totals
from node.runtime.files import write_atomically
from node.runtime.home import read_json

CUT_OFF = "waiting for the owner"
_FILE = "status.json"
_WRITE_SECONDS = 0.5

log = logging.getLogger(__name__)


class Status(msgspec.Struct):
    key: str
    name: str
    address: str = ""
    run: str | None = None
    run_name: str = ""
    roles: tuple[str, ...] = ()
    activity: str = "starting"
    since: float = msgspec.field(default_factory=time.time)
    step: int | None = None
    peers: int = 0
    totals: Totals = Totals()
    receipts: tuple[Receipt, ...] = ()
    slashed: str | None = None
    why: str = ""
    reachable: bool | None = None
    monitor: str = ""
    version: int = 1

    def figures(self) -> dict[str, float]:
        return asdict(self.totals) | {"peers": self.peers, "policy": self.step or 0}

    def trouble(self) -> str | None:
        stuck = (CUT_OFF, "waiting for a bootstrap", "waiting to", "slashed")
        return self.activity if self.activity.startswith(stuck) else None

    def doing(self, activity: str) -> None:
        if activity != self.activity:
            self.activity, self.since = activity, time.time()
            log.info("%s", activity)

    async def keep_written(self, home: Path) -> None:
        written = b""
        try:
            while True:
                if (current := msgspec.json.encode(self)) != written:
                    write_atomically(home / _FILE, written := current, durable=False)
                await asyncio.sleep(_WRITE_SECONDS)
        finally:
            write_atomically(home / _FILE, msgspec.json.encode(self), durable=False)


def read_status(home: Path) -> Status | None:
    return read_json(home / _FILE, Status)
