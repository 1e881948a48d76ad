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

from node.runtime.disk import writing_to
from node.runtime.files import set_aside, sync
from node.runtime.portable import make_portable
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
    """Copies a run's policy for a user. What they have added to `target`, or edited, is kept."""
    with updating(target) as draft:
        copy_files(source, draft)
        make_portable(draft)


def copy_files(source: Path, target: Path, shared: Collection[str] = ()) -> None:
    """Copies a folder's files into a new one. Weights that are `shared` may be hard links."""
    target.mkdir()
    for path in source.iterdir():
        copy_file(path, target / path.name, shares=path.name in shared and path.suffix == _WEIGHTS)


def copy_file(source: Path, target: Path, shares: bool = False) -> None:
    """Makes a new file with the same bytes. One that `shares` them is a read-only hard link."""
    if shares:
        with suppress(OSError):  # The file system may have no hard links.
            os.link(source, target)
            target.chmod(0o444)
    if not target.exists() and not _clone(source, target):
        shutil.copyfile(source, target)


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
    if target.is_symlink():
        target = target.resolve()
    with _beside(target) as draft:
        yield draft
        _sync_files(draft)
        if not target.exists():
            draft.rename(target)
            return
        # All go before any comes, so that a kill cannot leave the weights of two steps.
        _remove_files(target, like=draft)
        for path in list(draft.iterdir()):
            edited = target / path.name
            if os.path.lexists(edited):
                aside = set_aside(edited)
                log.warning("%s had been changed, and is kept as %s", edited, aside)
            path.rename(edited)


def remove_export(folder: Path, like: Path) -> None:
    """Removes another step of the model in `like`. What a user has added or edited stays."""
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
