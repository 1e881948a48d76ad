"""The trainer's one diagnosis, and its way to the terminal, to `status` and to a program.

A full disk holds the trainer's event loop still, so the telling is done in a thread of its own.
"""

import asyncio
import json
import logging
import math
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from node.errors import DiskFull
from node.protocol.diagnosis import Cause, Diagnosis
from node.runtime import disk
from node.runtime.concurrency import background, in_own_loop
from node.runtime.live_line import showing
from node.runtime.output import print_whole
from node.runtime.progress import current_task
from node.runtime.status import Status
from node.wording import time_in_words
from trainer.diagnosis import failures

State = Literal["loading", "running", "finished", "stopped", "crashed", "failed"]
LOOK_SECONDS = 0.1
# What limits the pace is news at most this often.
_PACE_SECONDS = 5.0
_ENDINGS: dict[Cause, State] = {
    Cause.FINISHED: "finished",
    Cause.STOPPED: "stopped",
    Cause.LEARNER_CRASHED: "crashed",
}
# The trainer's other lines say these already.
_UNTOLD = (Cause.LOADING, Cause.UNMEASURED, Cause.FINISHED, Cause.FAILED)

log = logging.getLogger(__name__)


class Bulletin:
    """Holds the diagnosis and the progress, for any thread to read."""

    def __init__(self, status: Status) -> None:
        self.status = status
        self.state: State = "loading"
        #: How the learner has died or hung, if it has.
        self.learners_crash: Callable[[], str | None] = lambda: None
        #: Whether each new cause is a line of JSON too. The line that says "ready" comes first.
        self.prints_json = False
        self._posted = Diagnosis(Cause.LOADING, "waiting", "The trainer is loading the run.")
        self._step = ""
        self._began = time.monotonic()
        self._told = Cause.LOADING
        self._pace_told_at = -math.inf
        self._telling = threading.Lock()

    @property
    def has_ended(self) -> bool:
        return self.state not in ("loading", "running")

    @property
    def diagnosis(self) -> Diagnosis:
        if self.has_ended:
            return self._posted
        if crash := self.learners_crash():
            return failures.learner_crashed(f"its process {crash}")
        full = disk.awaited()
        return failures.disk_full(full) if full else self._posted

    @property
    def progress(self) -> str:
        """The load, the download or the step that is under way."""
        if self.has_ended:
            return ""
        if self._step:
            return self._step
        return str(current_task() or f"loading ({time_in_words(time.monotonic() - self._began)})")

    def post(self, diagnosis: Diagnosis) -> None:
        if not self.has_ended:
            self._posted = diagnosis
            self.state = "running"

    def note_step(self, done: int, progress: str) -> None:
        self.status.step = done
        self._step = progress

    def end(self, diagnosis: Diagnosis) -> None:
        """Only the first ending counts."""
        if not self.has_ended:
            self._posted = diagnosis
            self.state = _ENDINGS.get(diagnosis.cause, "failed")
            self.tell()

    def end_with(self, error: BaseException) -> None:
        """A dead learner has many consequences, and any of them may be the first to be raised."""
        self.end(self.diagnosis if self.learners_crash() else failures.ending_of(error))

    def tell(self) -> None:
        """Bring the status up to date, and print the diagnosis if its cause is new."""
        with self._telling:
            status, diagnosis = self.status, self.diagnosis
            status.diagnosis = diagnosis
            status.progress = self.progress
            status.state = "ended" if self.has_ended else "working"
            if diagnosis.cause == self._told:
                return
            if diagnosis.level == "fine" and diagnosis.cause not in _UNTOLD:
                if time.monotonic() - self._pace_told_at < _PACE_SECONDS:
                    return
                self._pace_told_at = time.monotonic()
            self._told = diagnosis.cause
            if diagnosis.cause not in _UNTOLD:
                self._print(diagnosis)

    def _print(self, diagnosis: Diagnosis) -> None:
        log.log(logging.WARNING if diagnosis.level == "alarm" else logging.INFO, "%s", diagnosis)
        if self.prints_json:
            line = json.dumps({"event": "diagnosis", **msgspec.to_builtins(diagnosis)})
            with suppress(OSError):  # It may go to the disk that is full.
                print_whole(line, sys.stdout)


@asynccontextmanager
async def telling(bulletin: Bulletin, home: Path) -> AsyncIterator[None]:
    """Keeps the log, the live line and the home's status up to date, up to the block's end."""

    async def keep_telling() -> None:
        while True:
            bulletin.tell()
            await asyncio.sleep(LOOK_SECONDS)

    async def keep_written() -> None:
        with suppress(DiskFull):  # The owner has given up the wait.
            await bulletin.status.keep_written(home)

    with showing(lambda: bulletin.progress):
        async with in_own_loop(background(keep_telling(), keep_written())):
            try:
                yield
            except BaseException as error:
                bulletin.end_with(error)
                raise
            finally:
                await asyncio.sleep(2 * LOOK_SECONDS)  # For an open page to be told of the end.
