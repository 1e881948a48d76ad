"""An update whose pieces take no memory, and a store for it that needs no disk."""

from collections.abc import Sequence

from node.protocol.envelope import NO_RUN, Signed
from node.protocol.fields import Blob, Bytes, digest_of
from node.protocol.manifest import Manifest
from node.runtime.concurrency import Condition


class HollowBytes(bytes):
    """A few bytes that give their length as `size`. They can be hashed, and so forged, cheaply."""

    size: int

    def __new__(cls, content: bytes, size: int) -> "HollowBytes":
        hollow = super().__new__(cls, content)
        hollow.size = size
        return hollow

    def __len__(self) -> int:
        return self.size


class HollowUpdate:
    """A manifest whose delta has `count` pieces of one size. A delta's pieces are never packed."""

    def __init__(self, count: int, piece_size: int) -> None:
        self.contents = [HollowBytes(b"%d" % number, piece_size) for number in range(count)]
        self.pieces = tuple(Blob(digest_of(each), piece_size) for each in self.contents)
        self.numbers = {piece.digest: number for number, piece in enumerate(self.pieces)}
        self.manifest = Signed(b"", NO_RUN, "", Manifest(0, 1, None, (), self.pieces))
        self.every_piece = (1 << count) - 1


class HollowStore:
    """A `PieceStore` that only notes which pieces of the update it has."""

    def __init__(self, update: HollowUpdate, is_whole: bool = False) -> None:
        self.arrivals = Condition()
        self._update = update
        self._held = update.every_piece if is_whole else 0

    def has(self, digest: str) -> bool:
        return bool(self._held >> self._update.numbers[digest] & 1)

    def which(self, name: str, pieces: Sequence[Blob]) -> int:
        return self._held

    def blob_size(self, digest: str) -> int | None:
        data = self.get(digest)
        return None if data is None else len(data)

    def get(self, digest: str) -> bytes | None:
        return self._update.contents[self._update.numbers[digest]] if self.has(digest) else None

    def put(self, data: Bytes, checked: Blob | None = None) -> Blob:
        blob = checked or Blob.of(data)
        self._held |= 1 << self._update.numbers[blob.digest]
        return blob

    def write(self, manifest: str, digest: str, data: Bytes, lasting: bool = False) -> None:
        self.put(data)


class LyingStore(HollowStore):
    """What a liar serves from: it offers every piece, and each is wrong."""

    def __init__(self, update: HollowUpdate) -> None:
        super().__init__(update, is_whole=True)
        self._forgery = HollowBytes(b"forged", update.pieces[0].size)

    def get(self, digest: str) -> bytes | None:
        return self._forgery
