"""What a node answers to a peer that is downloading, over HTTPS or through a relay's tunnel."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import cast

from node.bounded import keep_newest
from node.errors import Refused
from node.net.heads import Heads
from node.net.peers import Peers
from node.net.rpc_queue import POLL_SECONDS
from node.net.uploads import Uploads
from node.protocol.fields import Blob
from node.protocol.manifest import Part, Shard
from node.transfer.catalog import Catalog
from node.transfer.codecs.shard import pack, packs_well
from node.transfer.download import PROBE_SIZE
from node.transfer.seeding import Seeding
from node.transfer.store import PieceStore

_BLOB = re.compile(r"blobs/([0-9a-f]{64})")
_PART = re.compile(r"checkpoints/([0-9a-f]{64})/(shards|delta)(?:/([0-9]{1,18}))?")
_MAX_SEEDINGS = 16


class PieceServer:
    """Answers a run's GETs. The `origin` sends each piece once before it sends any twice."""

    def __init__(
        self,
        heads: Heads,
        store: PieceStore,
        catalog: Catalog,
        peers: Peers,
        uploads: Uploads,
        origin: bool,
    ) -> None:
        self._heads = heads
        self._store = store
        self._catalog = catalog
        self._peers = peers
        self._uploads = uploads
        self._origin = origin
        self._seedings: dict[tuple[str, Part], Seeding] = {}

    @asynccontextmanager
    async def look_up(self, target: str, key: str, address: str) -> AsyncIterator[bytes | None]:
        """The answer to a GET of this path and query. It holds an upload slot for the block."""
        path, _, text = target.partition("?")
        query = _parse_query(text)
        if found := _PART.fullmatch(path):
            digest, part = found[1], cast(Part, found[2])
            if found[3] is None:
                yield await self._offer(digest, part, _number(query, "count"))
                return
            number = int(found[3])
            pieces = self._catalog.pieces(digest, part)
            if number >= len(pieces) or not self._store.has(pieces[number].digest):
                yield None
                return
            self._catalog.hold(digest, part)
            # Only a peer behind NAT itself knows whether its router lets hole punches through.
            passes_on = self._peers.is_dialled(key) or "serves" in query
            with (
                self._uploads.slot(key, address, pieces[number].size),
                _seeded(self._seeding(digest, part), number, passes_on),
            ):
                yield await asyncio.to_thread(_load, self._store, pieces[number], "packed" in query)
        elif found := _BLOB.fullmatch(path):
            size = self._store.blob_size(found[1])
            if size is None:
                yield None
                return
            with self._uploads.slot(key, address, size):
                yield await asyncio.to_thread(self._store.get, found[1])
        elif path == "head":
            yield await self._head(query)
        elif path == "probe":
            yield bytes(PROBE_SIZE)
        else:
            yield None

    async def _head(self, query: dict[str, str]) -> bytes | None:
        heads = self._heads
        after = _number(query, "after")
        await heads.after(after, POLL_SECONDS if "after" in query else 0)
        return heads.signed.raw if heads.signed and heads.sequence > after else None

    async def _offer(self, digest: str, part: Part, count: int) -> bytes | None:
        """A bit for each piece that is here, as soon as there are not `count` of them."""

        def here() -> int:
            return self._store.which(f"{digest}/{part}", self._catalog.pieces(digest, part))

        def has_news() -> bool:
            return here().bit_count() != count or self._is_past(digest)

        if not has_news():
            # A snapshot may be passed before it was built. Its successor's arrival then ends this.
            await self._store.arrivals.until(has_news, POLL_SECONDS)
        pieces = here()
        # Pieces that all versions share, such as the tokenizer, are here for a past one too.
        if pieces.bit_count() in (0, count) and self._is_past(digest):
            return None
        return pieces.to_bytes(max(1, (pieces.bit_length() + 7) // 8), "little")

    def _is_past(self, digest: str) -> bool:
        """Whether no more of this version will come. The origin builds only its snapshot anew."""
        if self._heads.signed is None:
            return False
        snapshot = self._heads.current.snapshot
        manifest = self._catalog.manifests.get(digest)
        if self._origin:
            return digest != snapshot.manifest
        return manifest is not None and manifest.body.step < snapshot.step

    def _seeding(self, digest: str, part: Part) -> Seeding | None:
        if self._origin and (digest, part) not in self._seedings:
            self._seedings[digest, part] = Seeding(len(self._catalog.pieces(digest, part)))
            keep_newest(self._seedings, _MAX_SEEDINGS)
        return self._seedings.get((digest, part))


@contextmanager
def _seeded(seeding: Seeding | None, piece: int, passes_on: bool) -> Iterator[None]:
    is_first = seeding is not None and seeding.take(piece, passes_on)
    is_whole = False
    try:
        yield
        is_whole = True
    finally:
        if seeding and is_first:
            seeding.left(piece, is_whole)


def _parse_query(text: str) -> dict[str, str]:
    """Every name and value in the protocol is a plain word or number, so none is unescaped."""
    query = {}
    for pair in text.split("&"):
        name, _, value = pair.partition("=")
        if value:
            query[name] = value
    return query


def _number(query: dict[str, str], name: str) -> int:
    try:
        return int(query.get(name, -1))
    except ValueError:
        raise Refused("malformed", f"{name!r} is not a number") from None


def _load(store: PieceStore, piece: Blob, packed: bool) -> bytes | None:
    data = store.get(piece.digest)
    if data and packed and isinstance(piece, Shard) and packs_well(data, piece.dtype):
        return min(data, pack(data, piece.dtype), key=len)
    return data
