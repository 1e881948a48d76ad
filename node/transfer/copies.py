"""One version's files in a store, and which of its shards are in them so far."""

from dataclasses import dataclass, field
from pathlib import Path

from node.protocol.manifest import Manifest, Shard


@dataclass
class Copy:
    """A model or draft. `places` says where each shard belongs, and `missing` which are absent.

    The files in `sound` are whole, and are never written to.
    """

    manifest: Manifest
    folder: Path
    whole: bool = False
    sound: set[str] = field(default_factory=set)
    places: dict[str, list[tuple[str, int, Shard]]] = field(default_factory=dict)
    missing: dict[str, Shard] = field(default_factory=dict)
    #: The size of each file, by its inode.
    sizes: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, offset, shard in self.manifest.shards():
            self.places.setdefault(shard.digest, []).append((name, offset, shard))
            if not self.whole and name not in self.sound:
                self.missing[shard.digest] = shard

    def take_sound(self, name: str) -> None:
        self.sound.add(name)
        self.missing = {d: shard for d, shard in self.missing.items() if self.to_write(d)}

    def to_write(self, digest: str) -> list[tuple[str, int, Shard]]:
        return [place for place in self.places[digest] if place[0] not in self.sound]

    def measure(self) -> None:
        files = self.manifest.files
        self.sizes = {(self.folder / file.name).stat().st_ino: file.size for file in files}

    def has(self, digest: str) -> bool:
        return digest in self.places and digest not in self.missing

    @property
    def lacking(self) -> int:
        return sum(shard.size * len(self.to_write(d)) for d, shard in self.missing.items())
