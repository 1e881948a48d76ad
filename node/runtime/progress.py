"""A download's progress on standard error: a bar on a terminal, a few lines anywhere else."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as rich
from rich.console import Console

#: Called with what is being done, the bytes that are done, and the bytes in all.
Report = Callable[[str, int, int], None]
log = logging.getLogger(__name__)


@contextmanager
def progress_bar() -> Iterator[Report]:
    if not sys.stderr.isatty():
        yield log_progress()
        return
    with rich.Progress(
        rich.TextColumn("{task.description}"),
        rich.BarColumn(),
        rich.DownloadColumn(),
        rich.TransferSpeedColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", visible=False)

        def show(what: str, done: int, total: int) -> None:
            if what != bar.tasks[0].description:
                bar.reset(task, description=what, completed=done, total=total, visible=True)
            bar.update(task, completed=done)

        yield show


def log_progress() -> Report:
    last = ("", 0)

    def show(what: str, done: int, total: int) -> None:
        nonlocal last
        if total <= 1e7:
            return
        quarter = (what, 4 * done // total)
        if quarter != last:
            last = quarter
            log.info("%s: %.0f of %.0f MB", what, done / 1e6, total / 1e6)

    return show
