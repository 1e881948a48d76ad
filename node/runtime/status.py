"""What a daemon is doing, kept in its home for the command `status` to read."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

import msgspec
from msgspec.structs import asdict, replace

from node.errors import DiskFull
from node.protocol.diagnosis import Diagnosis
from node.protocol.fields import KiB
from node.protocol.peer import Roles
from node.protocol.pool import MemberStatus, Phase, Receipt, Totals
from node.runtime import disk
from node.runtime.files import write_atomically
from node.runtime.stored import read_json, read_or_set_aside

#: A node is `waiting` for something that is normal, such as open slots. It is `cut-off` from the
#: owner, or `stuck` on something else that should have worked. A trainer notes when it has `ended`.
State = Literal["working", "waiting", "cut-off", "stuck", "slashed", "ended"]
_FILE = "status.json"
# Given up on a full disk, so that the status can still say that it is full.
_SPARE_FILE = ".status.spare"
_SPARE_SIZE = 64 * KiB
_WRITE_SECONDS = 0.5
_MOST_RUNS = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Activity:
    """What a daemon is doing. Code goes by the state. The text is for people."""

    state: State
    text: str


#: Is told what something is waiting for, each time that it looks again.
Waiting = Callable[[Activity], None]


class NatReport(msgspec.Struct, frozen=True):
    """How a node can be reached.

    `kinds` has a fixed name for each IP version, which `docs/networking.md` lists.
    """

    kinds: dict[str, str] = {}
    #: For people: what kind of NAT it has, how peers get to the node, and what would be better.
    line: str = ""
    reached: str = ""
    advice: str = ""
    links: int = 0


class Status(msgspec.Struct):
    """What `status.json` holds. `since` is only shown, and nothing is decided from it."""

    IF_DAMAGED: ClassVar[str] = "nothing is lost, and a running node writes it anew"

    key: str
    name: str
    address: str = ""
    run: str | None = None
    run_name: str = ""
    roles: Roles = ()
    state: State = "working"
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
    owners_activity: str = ""
    sent_bytes: int = 0
    #: The owners' last word. A run that was left for another may never enter it in its ledger.
    by_run: dict[str, Totals] = {}
    line: NatReport = NatReport()
    phase: Phase = "ready"
    #: The run's, as its owner last told it.
    diagnosis: Diagnosis | None = None
    #: The download, the load or the step that is under way, with the time left.
    progress: str = ""
    version: int = 1

    def metrics(self) -> dict[str, float]:
        return asdict(self.totals) | {"peers": self.peers, "policy": self.step or 0}

    def trouble(self) -> str | None:
        return disk.trouble() or (None if self.state in ("working", "waiting") else self.activity)

    @property
    def current(self) -> Activity:
        return Activity(self.state, self.activity)

    def doing(self, activity: Activity) -> None:
        if activity != self.current:
            self.state = activity.state
            self.activity = activity.text
            self.since = time.time()
            log.info("%s", activity.text)

    def note(self, member_status: MemberStatus) -> None:
        self.totals = member_status.totals
        self.receipts = member_status.receipts
        self.slashed = member_status.slashed
        self.owners_activity = member_status.activity
        self.diagnosis = member_status.diagnosis
        if self.run:
            by_run = self.by_run | {self.run: self.totals}
            self.by_run = dict(list(by_run.items())[-_MOST_RUNS:])

    def enter(self, run: str, name: str) -> None:
        self.run = run
        self.run_name = name
        self.step = None
        self.roles = ()
        self.totals = Totals()
        self.receipts = ()
        self.owners_activity = ""
        self.diagnosis = None

    async def keep_written(self, home: Path) -> None:
        path = home / _FILE
        if earlier := read_or_set_aside(path, Status):
            self.by_run = earlier.by_run | self.by_run
        try:
            while True:
                await disk.wait_for_room(partial(self._update, path), home)
                await asyncio.sleep(_WRITE_SECONDS)
        finally:
            with suppress(DiskFull):
                self._write(path, disk.trouble())

    async def _update(self, path: Path) -> None:
        spare = path.with_name(_SPARE_FILE)
        try:
            if not spare.exists():
                with disk.writing_to(path.parent):
                    write_atomically(spare, os.urandom(_SPARE_SIZE), durable=False)
            self._write(path, disk.trouble())
        except DiskFull as error:
            spare.unlink(missing_ok=True)
            self._write(path, f"waiting for room: {error}")
            raise

    def _write(self, path: Path, trouble: str | None) -> None:
        """Compares with the disk and not with what it last wrote, so that damage is mended."""
        is_stuck = trouble and self.state != "ended"
        shown = replace(self, state="stuck", activity=trouble) if is_stuck else self
        with disk.writing_to(path.parent):
            if read_or_set_aside(path, Status) != shown:
                write_atomically(path, msgspec.json.encode(shown), durable=False)


class SideLine:
    """For a role beside a node's main one. It takes the status only while it is at work."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._shown: Activity | None = None
        self._before = status.current

    def doing(self, activity: Activity) -> None:
        status = self._status
        if status.current != self._shown:
            self._before = status.current
        if activity.state == "working":
            self._shown = activity
            status.doing(activity)
        elif status.current == self._shown:
            status.doing(self._before)


def read_status(home: Path) -> Status | None:
    return read_json(home / _FILE, Status)
