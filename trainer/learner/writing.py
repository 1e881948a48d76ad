"""Writes a policy between the daemon's calls. So it can only tell of its end through the disk."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from node.errors import DiskFull, cause_of
from node.runtime import disk
from node.runtime.files import write_atomically
from node.runtime.scratch import ScratchFolder
from node.runtime.watchdog import report_progress, report_room
from trainer.learner.ranks import Ranks

#: Reads each weight once, by its name and in order, and makes the folder.
Write = Callable[[Callable[[str], torch.Tensor], Path], None]


def write_when_possible(
    weights: Mapping[str, torch.Tensor], ranks: Ranks, write: Write, folder: Path
) -> None:
    """Every rank calls it, and the first one writes. See `Learner.publish`."""
    if ranks.own:
        while ranks.gathers_again():
            for weight in weights.values():
                ranks.gather(weight)
        return
    try:
        _insist(partial(_try, weights, ranks, write, folder))
    except Exception as error:
        _insist(partial(write_atomically, folder.with_suffix(".failed"), cause_of(error).encode()))
        raise
    finally:
        ranks.gathers_again(False)


def _try(weights: Mapping[str, torch.Tensor], ranks: Ranks, write: Write, folder: Path) -> None:
    unread = dict(weights)
    with disk.writing_to(folder), ScratchFolder(folder.parent) as scratch:
        disk.require_room(scratch, 2 * sum(each.numel() for each in weights.values()))
        draft = scratch / folder.name
        ranks.gathers_again(True)
        try:
            write(lambda name: ranks.gather(unread.pop(name)), draft)
        finally:
            if ranks.count > 1:  # The others send them all.
                for weight in unread.values():
                    ranks.gather(weight)
        draft.rename(folder)


def _insist(write: Callable[[], None]) -> None:
    """The daemon says that the disk is full, and ends this process if it gives up."""
    try:
        while True:
            started = time.monotonic()
            try:
                return write()
            except DiskFull:
                report_room(is_lacking=True)
            for _ in range(round(disk.pause_after(time.monotonic() - started))):
                report_progress()
                time.sleep(1.0)
    finally:
        report_room(is_lacking=False)
