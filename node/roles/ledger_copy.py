"""A copy of a run's ledger in a file, which anyone can check with no network.

The file is the run's record and then each entry, every one after its length as a uint32.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from node.errors import Refused, Unavailable, UserError
from node.net.bans import Bans
from node.net.heads import Heads
from node.protocol.envelope import Signed, verify
from node.protocol.ledger import LedgerEntry, verify_chain
from node.protocol.run import Run
from node.runtime.files import write_atomically

if TYPE_CHECKING:  # `ledger` reads a copy without the network's libraries.
    from node.transfer.blobs import Blobs

_LENGTH_SIZE = 4

log = logging.getLogger(__name__)


def copy_path(home: Path, run_id: str) -> Path:
    return home / "ledgers" / f"{run_id}.ledger"


@contextmanager
def read_copy(path: Path) -> Iterator[tuple[Signed[Run], Iterator[Signed[LedgerEntry]]]]:
    """The entries are checked as they are read."""
    try:
        records = _records(path)
        run = verify(next(records, b""), Run)
        yield run, verify_chain(run, records)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Refused as refusal:
        raise UserError(f"{path} is not a sound ledger: {refusal}") from refusal


class LedgerCopy:
    """Keeps a home's copy level with the head. The entries also go in the store, to be served."""

    def __init__(
        self, home: Path, run: Signed[Run], heads: Heads, blobs: "Blobs", bans: Bans
    ) -> None:
        self._path = copy_path(home, run.digest)
        self._run, self._heads, self._blobs, self._bans = run, heads, blobs, bans
        self._tip, self._count, self._lock = run.digest, 0, asyncio.Lock()
        if not self._path.exists():
            self._path.parent.mkdir(exist_ok=True)
            write_atomically(self._path, _framed(run.raw))
        size = len(_framed(run.raw))
        try:
            with read_copy(self._path) as (_, entries):
                for entry in entries:
                    self._tip, self._count = entry.digest, self._count + 1
                    size += _LENGTH_SIZE + len(entry.raw)
                    bans.note(entry.body)
        except UserError as error:
            log.warning("%s; the rest is fetched again", error)
            with self._path.open("r+b") as file:
                file.write(_framed(run.raw))
            os.truncate(self._path, size)

    async def follow(self) -> None:
        heads = self._heads
        await heads.first()
        while True:
            await heads.changes.until(lambda: heads.current.ledger not in (None, self._tip))
            try:
                await self.catch_up()
            except (Unavailable, Refused) as error:
                log.debug("cannot copy the ledger yet: %s", error)
                await asyncio.sleep(2.0)

    async def catch_up(self) -> None:
        async with self._lock:
            run, missing = self._run, []
            digest, number = self._heads.current.ledger or self._tip, None
            while digest != self._tip:
                raw = await self._blobs.get(digest, LedgerEntry.LIMIT)
                entry = verify(raw, LedgerEntry, run.digest, run.signer).body
                if entry.number < self._count or number not in (None, entry.number + 1):
                    raise Refused("broken-chain", "the owner's ledger does not continue this copy")
                missing.append(digest)
                digest, number = entry.previous, entry.number
            with self._path.open("ab") as file:
                for digest in reversed(missing):
                    file.write(_framed(raw := await self._blobs.get(digest, LedgerEntry.LIMIT)))
                    self._bans.note(verify(raw, LedgerEntry, run.digest, run.signer).body)
                    self._tip, self._count = digest, self._count + 1


def _framed(raw: bytes) -> bytes:
    return len(raw).to_bytes(_LENGTH_SIZE) + raw


def _records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while length := file.read(_LENGTH_SIZE):
            yield file.read(min(int.from_bytes(length), LedgerEntry.LIMIT + 1))
