"""One run's bytes on this node's disk, each found by its digest.

    blobs/<digest>       manifests, deltas and task pages
    models/<manifest>/   a checkpoint whose every file has been checked
    drafts/<manifest>/   a checkpoint on its way

A shard is served straight from the model or draft that holds it, so nothing is stored twice.
Everything here can be fetched again, so nothing is synced: it is checked on opening instead.
"""

import hashlib
import shutil
import threading
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from node.errors import Refused
from node.files import write_atomically
from node.protocol.envelope import Signed, kind_of, verify
from node.protocol.fields import Blob, digest_of
from node.protocol.manifest import Manifest, Shard


@dataclass
class _Copy:
    """A model or draft. `places` says where each shard belongs, and `present` which are there."""

    manifest: Manifest
    folder: Path
    places: dict[str, list[tuple[str, int, Shard]]] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)
    whole: bool = False

    def __post_init__(self) -> None:
        for place in self.manifest.shards():
            self.places.setdefault(place[2].digest, []).append(place)


class Store:
    """Safe to call from several threads."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = threading.Lock()
        self._copies: dict[str, _Copy] = {}
        self._blobs: set[str] = set()
        for name in ("blobs", "models", "drafts"):
            (root / name).mkdir(parents=True, exist_ok=True)
        for path in (root / "blobs").iterdir():
            if _hash_file(path) == path.name:
                self._blobs.add(path.name)
            else:
                path.unlink()
        for folder in [*(root / "drafts").iterdir(), *(root / "models").iterdir()]:
            self._recover(folder)

    def has(self, digest: str) -> bool:
        with self._lock:
            return digest in self._blobs or any(digest in c.present for c in self._copies.values())

    def get(self, digest: str) -> bytes | None:
        with self._lock:  # Opened under the lock, a file stays readable when it is pruned.
            if digest in self._blobs:
                file, offset, size = (self.root / "blobs" / digest).open("rb"), 0, -1
            elif copy := next((c for c in self._copies.values() if digest in c.present), None):
                name, offset, shard = copy.places[digest][0]
                file, size = (copy.folder / name).open("rb"), shard.size
            else:
                return None
        with file:
            file.seek(offset)
            return file.read(size)

    def put(self, data: bytes) -> Blob:
        blob = Blob.of(data)
        write_atomically(self.root / "blobs" / blob.digest, data, durable=False)
        with self._lock:
            self._blobs.add(blob.digest)
        return blob

    def models(self) -> dict[str, Manifest]:
        with self._lock:
            return {digest: copy.manifest for digest, copy in self._copies.items() if copy.whole}

    def folder(self, manifest: str) -> Path:
        return self.root / "models" / manifest

    def begin(self, manifest: Signed[Manifest]) -> list[Shard]:
        """Start or resume a draft. Returns the shards that it lacks."""
        if manifest.digest not in self._copies:
            self.put(manifest.raw)
            copy = _Copy(manifest.body, self.root / "drafts" / manifest.digest)
            copy.folder.mkdir(exist_ok=True)
            for file in manifest.body.files:
                with (copy.folder / file.name).open("ab") as opened:
                    opened.truncate(file.size)
            with self._lock:
                self._copies[manifest.digest] = copy
        copy = self._copies[manifest.digest]
        return [
            places[0][2] for digest, places in copy.places.items() if digest not in copy.present
        ]

    def write(self, manifest: str, digest: str, data: bytes) -> None:
        """Put a shard that matches its digest wherever the draft needs it."""
        copy = self._copies[manifest]
        for name, offset, _ in copy.places[digest]:
            with (copy.folder / name).open("r+b") as file:
                file.seek(offset)
                file.write(data)
        with self._lock:
            copy.present.add(digest)

    def finish(self, manifest: str) -> None:
        """Check each file of a draft, and only then let it pass for a model."""
        copy = self._copies[manifest]
        for file in copy.manifest.files:
            if _hash_file(copy.folder / file.name) != file.sha256:
                self.delete(self.retire([manifest]))
                raise Refused("wrong-file", f"{file.name} does not have the published SHA-256")
        self._promote(manifest, copy)

    def adopt(self, manifest: Signed[Manifest], folder: Path) -> None:
        """Move in the folder from which this manifest was just made."""
        self.put(manifest.raw)
        self._promote(manifest.digest, _Copy(manifest.body, folder))

    def copies(self) -> set[str]:
        """The manifests of the models and drafts."""
        with self._lock:
            return set(self._copies)

    def manifests(self) -> list[Signed[Manifest]]:
        """Every manifest among the blobs."""
        found = []
        for digest in list(self._blobs):
            with suppress(Refused):
                if kind_of(_read(self.root / "blobs" / digest, 0, 32)) == Manifest.KIND:
                    found.append(verify(self.get(digest) or b"", Manifest, run=None))
        return found

    def retire(self, copies: Collection[str]) -> list[Path]:
        """Take models or drafts out of use at once. Returns the folders to `delete` at leisure."""
        with self._lock:
            return [
                self._copies.pop(name).folder.rename(self.root / "drafts" / uuid.uuid4().hex)
                for name in copies
            ]

    def delete(self, folders: Collection[Path], blobs: Collection[str] = ()) -> None:
        with self._lock:
            self._blobs.difference_update(blobs)
        for digest in blobs:
            (self.root / "blobs" / digest).unlink(missing_ok=True)
        for folder in folders:
            shutil.rmtree(folder)

    def _promote(self, manifest: str, copy: _Copy) -> None:
        with self._lock:
            copy.folder = copy.folder.rename(self.folder(manifest))
            copy.present, copy.whole = set(copy.places), True
            self._copies[manifest] = copy

    def _recover(self, folder: Path) -> None:
        """Keep the good shards of what an earlier process left."""
        raw = self.get(folder.name)
        if raw is None or folder.name in self._copies:
            shutil.rmtree(folder)
            return
        folder = folder.rename(self.root / "drafts" / folder.name)
        manifest = verify(raw, Manifest, run=None)
        self.begin(manifest)
        copy = self._copies[manifest.digest]
        for digest, places in copy.places.items():
            if all(digest_of(_read(folder / n, at, s.size)) == digest for n, at, s in places):
                copy.present.add(digest)
        if len(copy.present) == len(copy.places):
            self._promote(manifest.digest, copy)


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
