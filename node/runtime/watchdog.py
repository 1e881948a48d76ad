"""Tells a child that has hung from one that is only slow. A call may take any time in all.

The child calls `report_progress` as it works, and marks what it cannot report on with `patiently`.
The parent looks at that and at the system's counters, so it needs no answer from the child.

Time is counted in looks, never read from a clock. A machine that sleeps, or a group of processes
that is frozen, takes no looks meanwhile, so no time has passed when it wakes.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Literal, get_args

import psutil

from node.protocol.fields import KiB

LOOK_SECONDS = 1.0
# How long a child may be stopped, or asleep with nothing to wait for.
_STILL_SECONDS = 60.0
# How long it may compute between reports. One layer of a 32B model over 32,000 tokens takes a CPU
# some minutes. Only the time for which it really had a core counts.
_SPIN_SECONDS = 900.0
# How long it may wait for a disk, for a core, or in `patiently`. A collective gives up sooner.
_PATIENT_SECONDS = 3600.0
# Libraries' threads poll even in a deadlock. Less than these is their noise, and not work.
_SOME_CPU_SHARE = 0.02
_SOME_BYTES = 64 * KiB

# The places of the counters.
_REPORTS, _PATIENT, _STARTS_BEGUN, _STARTS_ENDED, _LACKS_ROOM, _TASK, _DONE, _TOTAL = range(8)
_SIZE = 64

Task = Literal["downloading the model", "quantising the model", "loading the model"]
_TASKS: tuple[Task, ...] = get_args(Task)


class Vitals:
    """Counters in memory that a child and its parent share, by a file with no name."""

    def __init__(self, descriptor: int = -1) -> None:
        self.counts = memoryview(mmap.mmap(descriptor, _SIZE)).cast("q")

    @property
    def has_started(self) -> bool | None:
        """Whether each `starting_engine` came to its end. None if there has been none."""
        begun = self.counts[_STARTS_BEGUN]
        return begun == self.counts[_STARTS_ENDED] if begun else None

    @property
    def lacks_room(self) -> bool:
        return bool(self.counts[_LACKS_ROOM])

    @property
    def task(self) -> tuple[Task, int, int] | None:
        """What the child is `measuring`, with the bytes that are done and the bytes in all."""
        task, done, total = self.counts[_TASK:]
        return (_TASKS[task], min(done, total), total) if total else None


# In a process that is nobody's child, it is written and never read.
_own = Vitals()
_patience = threading.Lock()


def report_progress() -> None:
    """Says that a piece of the work is done. It is cheap enough for every layer of every token."""
    _own.counts[_REPORTS] += 1


def report_room(is_lacking: bool) -> None:
    """Whether work that goes on between calls is waiting for room on a disk, which is no hang."""
    _own.counts[_LACKS_ROOM] = is_lacking


def report_bytes(task: Task, done: int, total: int) -> None:
    """Says how far a long task has come, for the progress line. Call it within `measuring`."""
    _own.counts[_TASK] = _TASKS.index(task)
    _own.counts[_DONE] = done
    _own.counts[_TOTAL] = total


@contextmanager
def measuring() -> Iterator[None]:
    try:
        yield
    finally:
        _own.counts[_TOTAL] = 0


@contextmanager
def patiently() -> Iterator[None]:
    """For waiting on another process or machine, and for a library's work that makes no reports."""
    with _patience:
        _own.counts[_PATIENT] += 1
    try:
        yield
    finally:
        with _patience:
            _own.counts[_PATIENT] -= 1


@contextmanager
def starting_engine() -> Iterator[None]:
    """Lets the parent tell an engine that cannot start from one that some piece of work broke."""
    _own.counts[_STARTS_BEGUN] += 1
    yield
    _own.counts[_STARTS_ENDED] = _own.counts[_STARTS_BEGUN]


@contextmanager
def new_vitals() -> Iterator[tuple[Vitals, int]]:
    """New counters, and the descriptor by which a child that starts in the block can join them."""
    with _nameless_file() as file:
        os.write(file.fileno(), bytes(_SIZE))
        yield Vitals(file.fileno()), file.fileno()


def _nameless_file() -> IO[bytes]:
    """A volunteer's temporary folder may be full, so memory is preferred."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("vitals"), "wb")
    return tempfile.TemporaryFile()


def join_vitals(descriptor: int) -> None:
    _own.counts = Vitals(descriptor).counts
    os.close(descriptor)


@dataclass(frozen=True)
class Look:
    """A child at one moment. `cpu` seconds and `moved` bytes include those of its descendants."""

    reports: int = 0
    cpu: float = 0.0
    moved: int = 0
    is_stopped: bool = False
    #: It has said that it is waiting, or is doing work on which it cannot report.
    is_patient: bool = False
    #: A thread of it is running, or waits for a core or a disk.
    is_awake: bool = False


def look_at(pid: int, vitals: Vitals) -> Look:
    cpu = 0.0
    moved = 0
    states = []
    for process in family_of(pid):
        with suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])  # With its children's that have ended.
            if hasattr(process, "io_counters"):  # macOS has none.
                counters = process.io_counters()
                moved += counters.read_chars + counters.write_chars + counters.read_bytes
        with suppress(psutil.Error):
            states.append(process.status())
            if psutil.LINUX:  # Its first thread may sleep while the others wait for a core.
                states += [psutil.Process(thread.id).status() for thread in process.threads()]
    return Look(
        reports=vitals.counts[_REPORTS],
        cpu=cpu,
        moved=moved,
        is_stopped=states[:1] in ([psutil.STATUS_STOPPED], [psutil.STATUS_TRACING_STOP]),
        is_patient=vitals.counts[_PATIENT] > 0,
        is_awake=psutil.STATUS_RUNNING in states or psutil.STATUS_DISK_SLEEP in states,
    )


def family_of(pid: int) -> list[psutil.Process]:
    """A process and then its descendants, or nothing if it has gone."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


class Watchdog:
    """Judges one call from a look every `LOOK_SECONDS`. No I/O.

    With `is_patient`, all of the call is taken to be in `patiently`.
    """

    def __init__(self, first: Look, is_patient: bool = False) -> None:
        self._is_patient = is_patient
        self._last = first
        self._stopped = 0.0
        self._note_progress()

    def hang(self, look: Look) -> str | None:
        """What the child has done instead of making progress, once that has lasted too long."""
        last, self._last = self._last, look
        is_patient = self._is_patient or look.is_patient
        cpu = max(0.0, look.cpu - last.cpu)
        self._stopped = self._stopped + LOOK_SECONDS if look.is_stopped else 0.0
        self._cpu += cpu
        self._moved += max(0, look.moved - last.moved)
        self._waited += LOOK_SECONDS
        if not is_patient:
            self._spun += min(cpu, LOOK_SECONDS)
            if not (look.is_awake or look.is_stopped):
                self._slept += LOOK_SECONDS
        if look.reports != last.reports or self._moved >= _SOME_BYTES:
            self._note_progress()
        elif self._cpu >= _SOME_CPU_SHARE * _STILL_SECONDS:
            self._note_life()
        for what, lasted, limit in (
            ("was stopped", self._stopped, _STILL_SECONDS),
            ("did nothing", self._slept, _STILL_SECONDS),
            ("computed with no progress", self._spun, _SPIN_SECONDS),
            ("waited with no progress", self._waited, _PATIENT_SECONDS),
        ):
            if lasted >= limit:
                return f"{what} for {limit:g} s"
        return None

    def _note_progress(self) -> None:
        self._moved = 0
        self._spun = 0.0
        self._note_life()

    def _note_life(self) -> None:
        self._cpu = self._slept = self._waited = 0.0
