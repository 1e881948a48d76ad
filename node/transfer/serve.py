"""What a node answers to a peer that is downloading, over HTTPS or through a relay's tunnel."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast
from urllib.parse import parse_qsl

from node.errors import Refused
from node.net.call_queue import POLL_SECONDS
from node.net.uploads import Uploads
from node.protocol.fields import Blob
from node.protocol.manifest import Part, Shard
from node.transfer.blobs import Swarm
from node.transfer.codecs import shard as codecs
from node.transfer.download import PROBE_SIZE
from node.transfer.store import Store

_BLOB = re.compile(r"blobs/([0-9a-f]{64})")
_PART = re.compile(r"checkpoints/([0-9a-f]{64})/(shards|delta)(?:/([0-9]{1,18}))?")


@asynccontextmanager
async def look_up(
    swarm: Swarm, uploads: Uploads, target: str, key: str, address: str
) -> AsyncIterator[bytes | None]:
    """The answer to a GET of this path and query. An upload slot is held until the block ends."""
    path, _, text = target.partition("?")
    query, store = dict(parse_qsl(text)), swarm.store
    if path == "head":
        after = _number(query, "after")
        await swarm.head_after(after, POLL_SECONDS if "after" in query else 0)
        yield swarm.signed_head.raw if swarm.signed_head and swarm.sequence > after else None
    elif path == "probe":
        yield bytes(PROBE_SIZE)
    elif (blob := _BLOB.fullmatch(path)) and (size := store.blob_size(blob[1])) is not None:
        with uploads.slot(key, address, size):
            yield await asyncio.to_thread(store.get, blob[1])
    elif (found := _PART.fullmatch(path)) is None:
        yield None
    elif found[3] is None:
        yield await _offer(swarm, found[1], cast(Part, found[2]), _number(query, "count"))
    else:
        digest, part, number = found[1], cast(Part, found[2]), int(found[3])
        pieces = swarm.catalog.pieces(digest, part)
        if number >= len(pieces) or not store.has(pieces[number].digest):
            yield None
            return
        swarm.catalog.hold(digest, part)
        with uploads.slot(key, address, pieces[number].size):
            if seeding := swarm.seeding(digest, part):
                seeding.take(number, passes_on=key in swarm.peers)
            yield await asyncio.to_thread(_load, store, pieces[number], "packed" in query)


async def _offer(swarm: Swarm, digest: str, part: Part, count: int) -> bytes:
    """A bit for each piece that is here, as soon as there are not `count` of them."""

    def here() -> int:
        return swarm.store.which(f"{digest}/{part}", swarm.catalog.pieces(digest, part))

    await swarm.arrivals.until(lambda: here().bit_count() != count, POLL_SECONDS)
    pieces = here()
    return pieces.to_bytes(max(1, (pieces.bit_length() + 7) // 8), "little")


def _number(query: dict[str, str], name: str) -> int:
    try:
        return int(query.get(name, -1))
    except ValueError:
        raise Refused("malformed", f"{name!r} is not a number") from None


def _load(store: Store, piece: Blob, packed: bool) -> bytes | None:
    data = store.get(piece.digest)
    if data and packed and isinstance(piece, Shard) and codecs.packs_well(data, piece.dtype):
        return min(data, codecs.pack(data, piece.dtype), key=len)
    return data
