"""Copies of a model's folder. What a user gets shares no file with what a run goes on using."""

import fcntl
import filecmp
import logging
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from node.model.portable import make_portable
from node.runtime.disk import writing_to
from node.runtime.files import set_aside, sync
from node.runtime.scratch import ScratchFolder

_WEIGHTS = ".safetensors"
# Linux's FICLONE: a copy that takes no room until it is changed, on Btrfs, XFS and ZFS.
_CLONE = 0x40049409

log = logging.getLogger(__name__)


def export_folder(source: Path, target: Path) -> None:
    """Make `target` a copy of `source`, whole and on disk, in place of whatever was there."""
    with replacing(target) as draft:
        copy_files(source, draft)


def link_folder(source: Path, target: Path) -> None:
    """As `export_folder`, for the run's own use. The weights are shared, and so read-only."""
    with replacing(target) as draft:
        copy_files(source, draft, {path.name for path in source.iterdir()})


def update_folder(source: Path, target: Path) -> None:
    """A run's policy, for a user. What they have added to `target`, or edited there, is kept."""
    with updating(target) as draft:
        copy_files(source, draft)
        make_portable(draft)


def copy_files(source: Path, target: Path, shared: Collection[str] = ()) -> None:
    """Into a new folder. Weights that are `shared` are hard links, where there are any."""
    target.mkdir()
    for path in source.iterdir():
        copy = target / path.name
        if path.name in shared and path.suffix == _WEIGHTS:
            with suppress(OSError):
                os.link(path, copy)
                copy.chmod(0o444)
        if not copy.exists() and not _clone(path, copy):
            shutil.copyfile(path, copy)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """The block makes a folder at the path that it gets, which then becomes `target`."""
    with _beside(target) as draft:
        yield draft
        _sync_files(draft)
        if target.exists():
            target.rename(draft.with_name("old"))
        draft.rename(target)


@contextmanager
def updating(target: Path) -> Iterator[Path]:
    """As `replacing`, but only the files that the block makes are replaced."""
    with _beside(target := target.resolve() if target.is_symlink() else target) as draft:
        yield draft
        _sync_files(draft)
        if not target.exists():
            draft.rename(target)
            return
        # All go before any comes, so that a kill cannot leave the weights of two steps.
        _remove_files(target, like=draft)
        for path in [*draft.iterdir()]:
            edited = target / path.name
            if os.path.lexists(edited):
                log.warning("%s had been changed, and is kept as %s", edited, set_aside(edited))
            path.rename(edited)


def remove_export(folder: Path, like: Path) -> None:
    """Of another step of the model in `like`. What a user has added or edited stays."""
    _remove_files(folder, like)
    with suppress(OSError):
        folder.rmdir()


def _remove_files(folder: Path, like: Path) -> None:
    """From step to step only the weights change, so any other difference is a user's edit."""
    for model in like.iterdir():
        path = folder / model.name
        if path.is_file() and (path.suffix == _WEIGHTS or filecmp.cmp(path, model, shallow=False)):
            path.unlink()


@contextmanager
def _beside(target: Path) -> Iterator[Path]:
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with ScratchFolder(target.parent) as scratch:
            yield scratch / "new"
        sync(target.parent)


def _sync_files(folder: Path) -> None:
    for path in (*folder.iterdir(), folder):
        sync(path)


def _clone(source: Path, target: Path) -> bool:
    if sys.platform == "linux":
        with suppress(OSError), source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _CLONE, original.fileno())
            return True
    return False
