"""One run's bytes on this node's disk, each found by its digest.

    blobs/<digest>       manifests, deltas and task pages
    models/<manifest>/   a checkpoint that is whole, and has been checked
    drafts/<manifest>/   a checkpoint on its way, in sparse files

A shard is served straight from the model or draft that holds it, so nothing is stored twice.
A file of weights that two versions share, such as the base of a LoRA run, is a hard link.
Nothing is synced: all is checked against its digest on opening, which also resumes each draft.
"""

import errno
import os
import shutil
import threading
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from node.errors import NoRoom, Refused
from node.protocol.envelope import Signed, kind_of, verify
from node.protocol.fields import Blob, Bytes, MiB, digest_of
from node.protocol.manifest import CumulativeDelta, File, Manifest, Shard
from node.runtime.concurrency import Condition
from node.runtime.disk import require_room, writing_to
from node.runtime.files import hash_file, write_atomically
from node.transfer.copies import Copy
from node.transfer.integrity import IntegrityCache

# Room is made for this much more, so that a manifest or a task page never finds the store full.
_HEADROOM = 32 * MiB
_BULK_SIZE = 16 * MiB


class PieceStore(Protocol):
    """What a download and its server need of a `Store`. The simulator has one with no disk."""

    arrivals: Condition

    def has(self, digest: str) -> bool: ...

    def which(self, name: str, pieces: Sequence[Blob]) -> int: ...

    def blob_size(self, digest: str) -> int | None: ...

    def get(self, digest: str) -> bytes | None: ...

    def put(self, data: Bytes, checked: Blob | None = None) -> Blob: ...

    def write(self, manifest: str, digest: str, data: Bytes, lasting: bool = False) -> None: ...


class Store:
    """One run's blobs, models and drafts. It is safe to call from any thread.

    With the stores beside it, it holds at most `limit` bytes.
    """

    def __init__(self, root: Path, limit: int | None = None) -> None:
        self.root = root
        #: Whoever has put new pieces here notifies this, from the event loop.
        self.arrivals = Condition()
        self._limit = limit
        self._beside = _size_beside(root) if limit else 0
        self._integrity = IntegrityCache()
        self._lock = threading.RLock()
        self._copies: dict[str, Copy] = {}
        self._blobs: dict[str, int] = {}
        self._bitmaps: dict[str, int] = {}
        for name in ("blobs", "models", "drafts"):
            (root / name).mkdir(parents=True, exist_ok=True)
        for path in (root / "blobs").iterdir():
            if hash_file(path) == path.name:
                self._blobs[path.name] = path.stat().st_size
            else:
                path.unlink()
        manifests = {manifest.digest: manifest.body for manifest in self.manifests()}
        for folder in [*(root / "drafts").iterdir(), *(root / "models").iterdir()]:
            if folder.name in manifests and folder.name not in self._copies:
                self._copies[folder.name] = Copy(manifests[folder.name], folder)
                self._audit(folder.name)
            else:
                shutil.rmtree(folder)

    def has(self, digest: str) -> bool:
        with self._lock:
            return digest in self._blobs or any(copy.has(digest) for copy in self._copies.values())

    def which(self, name: str, pieces: Sequence[Blob]) -> int:
        """A bit for each of these that is here. `name` stands for this very list.

        Every peer that is downloading asks at every change, so the answer is worked out only once.
        """
        with self._lock:
            if pieces and name not in self._bitmaps:
                self._bitmaps[name] = sum(self.has(p.digest) << n for n, p in enumerate(pieces))
            return self._bitmaps.get(name, 0)

    def blob_size(self, digest: str) -> int | None:
        return self._blobs.get(digest)

    def get(self, digest: str) -> bytes | None:
        with self._lock:  # Opened under the lock, a file stays readable when it is pruned.
            if digest in self._blobs:
                file = (self.root / "blobs" / digest).open("rb")
                offset, size = 0, -1
            elif copy := next((copy for copy in self._copies.values() if copy.has(digest)), None):
                name, offset, shard = copy.places[digest][0]
                file = (copy.folder / name).open("rb")
                size = shard.size
            else:
                return None
        with file:
            file.seek(offset)
            return file.read(size)

    def put(self, data: Bytes, checked: Blob | None = None) -> Blob:
        blob = checked or Blob.of(data)
        if blob.digest not in self._blobs:
            self.check_room(blob.size, headroom=False)
            with self._writing():
                write_atomically(self.root / "blobs" / blob.digest, data, durable=False)
            with self._changing():
                self._blobs[blob.digest] = blob.size
        return blob

    def manifests(self) -> list[Signed[Manifest]]:
        """Every manifest and cumulative delta among the blobs."""
        found = []
        for digest in list(self._blobs):
            with suppress(Refused):
                for shape in (Manifest, CumulativeDelta):
                    if kind_of(_read(self.root / "blobs" / digest, 0, 32)) == shape.KIND:
                        found.append(verify(self.get(digest) or b"", shape, run=None))
        return found

    def models(self) -> list[str]:
        with self._lock:
            return [digest for digest, copy in self._copies.items() if copy.whole]

    def lacking(self) -> dict[str, int]:
        """For each model and draft, the bytes that it lacks."""
        with self._lock:
            return {digest: copy.lacking for digest, copy in self._copies.items()}

    def folder(self, manifest: str) -> Path:
        return self.root / "models" / manifest

    def draft(self, manifest: str) -> Path:
        return self._copies[manifest].folder

    def begin(self, manifest: Signed[Manifest]) -> list[Shard]:
        """Start or resume a draft. Returns the shards that it lacks."""
        if manifest.digest not in self._copies:
            self.put(manifest.raw)
            copy = Copy(manifest.body, self.root / "drafts" / manifest.digest)
            self._lay_out(copy)
            with self._lock:
                self._copies[manifest.digest] = copy
        copy = self._copies[manifest.digest]
        self._link_shared(copy)
        return list(copy.missing.values())

    def lenders(self, manifest: Manifest) -> dict[File, str]:
        """Its files of weights that a model here has too, each with that model."""
        with self._lock:
            models = [(digest, copy) for digest, copy in self._copies.items() if copy.whole]
        held = {(f.name, f.sha256): digest for digest, copy in models for f in copy.manifest.files}
        wanted = (file for file in manifest.files if file.is_weights)
        return {f: held[f.name, f.sha256] for f in wanted if (f.name, f.sha256) in held}

    def is_sound(self, path: Path, file: File) -> bool:
        return self._integrity.holds(path, file.sha256)

    def fill_from_others(self, manifest: str) -> list[Shard]:
        """Copy into a draft the shards that other versions share. Returns those still lacking."""
        missing = self._copies[manifest].missing
        for digest in list(missing):
            data = self.get(digest)
            if data and digest_of(data) == digest:
                self.write(manifest, digest, data)
        return list(missing.values())

    def write(self, manifest: str, digest: str, data: Bytes, lasting: bool = False) -> None:
        """Put a checked shard where the draft needs it. A `lasting` one starts for the disk now."""
        copy = self._copies[manifest]
        for name, offset, _ in copy.to_write(digest):
            with self._writing(), (copy.folder / name).open("r+b") as file:
                file.seek(offset)
                file.write(data)
                if lasting and hasattr(os, "posix_fadvise"):
                    # On pages that are not yet on disk, this starts the writing and drops nothing.
                    os.posix_fadvise(file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)
        with self._changing():
            copy.missing.pop(digest, None)

    def finish(self, manifest: str) -> None:
        """Let a draft pass for a model. Each shard was checked before it was written.

        So the bulk is not hashed again. The rest is, since a run pins some files by their hashes.
        """
        copy = self._copies[manifest]
        for file in copy.manifest.files:
            path = copy.folder / file.name
            is_bulk = file.is_weights and file.size > _BULK_SIZE
            if is_bulk and not copy.missing and path.stat().st_size == file.size:
                self._integrity.vouch(path, file.sha256)
            elif not self.is_sound(path, file):
                self.delete(self.retire([manifest]))
                raise Refused("wrong-file", f"{file.name} does not have the published SHA-256")
        self._move(manifest, copy, whole=True)

    def adopt(self, manifest: Signed[Manifest], folder: Path) -> None:
        """Move in the folder from which this manifest was just made."""
        self.put(manifest.raw)
        self.delete(self.retire({manifest.digest} & self._copies.keys()))
        self._move(manifest.digest, Copy(manifest.body, folder, whole=True), whole=True)

    def audit(self, manifest: str) -> None:
        """Check a copy against the disk. A damaged model becomes a draft of its good shards."""
        self._integrity.forget()
        self._audit(manifest)

    def retire(self, copies: Collection[str]) -> list[Path]:
        """Take models or drafts out of use at once. Returns the folders to `delete` at leisure."""
        with self._changing():
            return [
                self._copies.pop(name).folder.rename(self.root / "drafts" / uuid.uuid4().hex)
                for name in copies
            ]

    def delete(self, folders: Collection[Path], blobs: Collection[str] = ()) -> None:
        for digest in blobs:
            with self._changing():
                self._blobs.pop(digest, None)
            (self.root / "blobs" / digest).unlink(missing_ok=True)
        for folder in folders:
            shutil.rmtree(folder)

    def check_room(self, size: int, without: Collection[str] = (), headroom: bool = True) -> None:
        """Raises `NoRoom` unless `size` more bytes would fit once these copies were gone."""
        with self._lock:
            used = self._beside + sum(self._blobs.values()) + self._size_of(self._copies)
            size -= self._size_of(self._copies) - self._size_of(self._copies.keys() - {*without})
        spare = min(_HEADROOM, (self._limit or 0) // 50) if headroom else 0
        if self._limit is not None and used + size + spare > self._limit:
            raise NoRoom(
                f"{(used + size + spare) / 1e9:.3g} GB are needed in {self.root.parent}, "
                f"and --max-disk allows {self._limit / 1e9:.3g}"
            )
        require_room(self.root, size)

    def _size_of(self, copies: Collection[str]) -> int:
        sizes = {inode: size for each in copies for inode, size in self._copies[each].sizes.items()}
        return sum(sizes.values()) - sum(self._copies[each].lacking for each in copies)

    def _audit(self, manifest: str) -> None:
        copy = self._copies[manifest]
        files = copy.manifest.files
        candidates = files if copy.folder == self.folder(manifest) else ()
        sound = {file.name for file in candidates if self.is_sound(copy.folder / file.name, file)}
        if len(sound) == len(files):
            with self._changing():
                copy.missing = {}
                copy.whole = True
                copy.measure()
            return
        copy = Copy(copy.manifest, copy.folder, sound=sound)
        self._move(manifest, copy, whole=False)
        self._lay_out(copy)
        for digest in list(copy.missing):
            places = copy.to_write(digest)
            if all(digest_of(_read(copy.folder / n, at, s.size)) == digest for n, at, s in places):
                with self._changing():
                    del copy.missing[digest]

    def _link_shared(self, copy: Copy) -> None:
        for file, lender in self.lenders(copy.manifest).items():
            if file.name in copy.sound:
                continue
            source = self.folder(lender) / file.name
            if not self.is_sound(source, file):
                for model in self.models():  # Any of them may have a link to it.
                    self._audit(model)
                continue
            # On a file system without hard links, the shards are copied.
            with suppress(OSError), self._changing():
                scratch = self.root / "blobs" / uuid.uuid4().hex
                os.link(source, scratch)
                scratch.replace(copy.folder / file.name)
                copy.take_sound(file.name)
                copy.measure()

    def _lay_out(self, copy: Copy) -> None:
        with self._writing():
            copy.folder.mkdir(exist_ok=True)
            for file in copy.manifest.files:
                if file.name in copy.sound:
                    continue
                path = copy.folder / file.name
                if path.exists() and path.stat().st_nlink > 1:
                    path.unlink()  # What is written here must not reach its other names.
                with suppress(OSError):
                    path.chmod(0o644)  # It may have been shared, and so read-only.
                with path.open("ab") as opened:
                    opened.truncate(file.size)
            copy.measure()

    def _move(self, manifest: str, copy: Copy, whole: bool) -> None:
        with self._changing():
            parent = self.root / ("models" if whole else "drafts")
            copy.folder = copy.folder.rename(parent / manifest)
            copy.whole = whole
            if whole:
                copy.measure()
            self._copies[manifest] = copy

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Around whatever alters the answer of `has`."""
        with self._lock:
            self._bitmaps.clear()
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with writing_to(self.root):
                yield
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise NoRoom(f"the disk of {self.root} takes no file as large as this run's") from error


def _size_beside(root: Path) -> int:
    """The bytes of the other runs' stores. A file with several names counts once."""
    beside = (path for path in root.parent.rglob("*") if not path.is_relative_to(root))
    stats = (path.stat() for path in beside if path.is_file())
    return sum({each.st_ino: each.st_size for each in stats}.values())


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
