"""A copy of a run's ledger in a file, which anyone can check with no network.

The file is the run's record and then each entry, every one after its length as a uint32.
"""

import asyncio
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from node.errors import Refused, Unavailable, UserError
from node.net.bans import Bans
from node.net.heads import Heads
from node.protocol.envelope import Signed, verify
from node.protocol.fields import short
from node.protocol.ledger import Event, LedgerEntry, verify_chain
from node.protocol.run import Run
from node.runtime.disk import block_for_room, wait_for_room
from node.runtime.files import append, write_atomically, writing_atomically

if TYPE_CHECKING:  # `ledger` reads a copy without the network's libraries.
    from node.transfer.blobs import Blobs

_LENGTH_SIZE = 4
# Each is a whole ledger, and an owner could fork at every entry.
_MAX_FORKS_KEPT = 4

log = logging.getLogger(__name__)


class _Place(NamedTuple):
    entries: int
    end: int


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
    """Keeps a home's copy level with the head. The entries also go in the store, to be served.

    The owner's chain forks when its trainer is restored from a backup. The copy then follows the
    owner, and the old one is kept aside as proof of what had been signed.
    """

    def __init__(
        self, home: Path, run: Signed[Run], heads: Heads, blobs: "Blobs", bans: Bans
    ) -> None:
        self._path = copy_path(home, run.digest)
        self._run = run
        self._heads = heads
        self._blobs = blobs
        self._bans = bans
        self._lock = asyncio.Lock()
        # For each record in order, the run's first: the entries up to it, and where it ends.
        self._places = {run.digest: _Place(0, len(_framed(run.raw)))}
        # The slashes and pardons, each after its entry's number.
        self._rulings: list[tuple[int, Event]] = []
        if not self._path.exists():
            block_for_room(partial(self._path.parent.mkdir, exist_ok=True), home)
            write_atomically(self._path, _framed(run.raw))
        try:
            with read_copy(self._path) as (stored, entries):
                if stored.digest != run.digest:
                    raise UserError(f"{self._path} is the ledger of another run")
                for entry in entries:
                    self._note(entry)
        except UserError as error:
            aside = block_for_room(partial(self._copy_aside, "damaged"), home)
            log.warning("%s; it is kept as %s, and the rest is fetched again", error, aside)
            with self._path.open("r+b") as file:
                file.write(_framed(run.raw))
            os.truncate(self._path, self._places[self._tip].end)

    async def follow(self) -> None:
        heads = self._heads
        await heads.first()
        while True:
            await heads.changes.until(lambda: self._wanted not in self._places)
            try:
                await self.catch_up()
            except (Unavailable, Refused) as error:
                log.debug("cannot copy the ledger yet: %s", error)
                await asyncio.sleep(2.0)

    async def catch_up(self) -> None:
        """A head that names an earlier entry of the copy changes nothing, as it may just be old."""
        await wait_for_room(self._catch_up, self._path)

    async def _catch_up(self) -> None:
        async with self._lock:
            digest = self._wanted
            number = None
            missing = []
            while digest not in self._places:
                entry = (await self._fetch(digest)).body
                if number not in (None, entry.number + 1):
                    raise Refused("broken-chain", f"entry {number} follows entry {entry.number}")
                missing.append(digest)
                digest, number = entry.previous, entry.number
            if not missing:
                return
            if number != self._places[digest].entries:
                raise Refused("broken-chain", f"entry {number} does not follow the one before it")
            if digest != self._tip:
                await self._go_back_to(digest)
            for digest in reversed(missing):
                signed = await self._fetch(digest)
                append(self._path, _framed(signed.raw))
                self._note(signed)

    @property
    def _wanted(self) -> str:
        return self._heads.current.ledger or self._run.digest

    @property
    def _tip(self) -> str:
        return next(reversed(self._places))

    async def _fetch(self, digest: str) -> Signed[LedgerEntry]:
        raw = await self._blobs.get(digest, LedgerEntry.LIMIT)
        return verify(raw, LedgerEntry, self._run.digest, self._run.signer)

    def _note(self, entry: Signed[LedgerEntry]) -> None:
        body = entry.body
        end = self._places[self._tip].end + _LENGTH_SIZE + len(entry.raw)
        self._places[entry.digest] = _Place(body.number + 1, end)
        for event in body.events:
            if event.kind == "slashed" or event.pardoned:
                self._rulings.append((body.number, event))
        self._bans.note(body)

    async def _go_back_to(self, digest: str) -> None:
        kept, end = self._places[digest]
        aside = await asyncio.to_thread(self._copy_aside, f"forked-{short(self._tip)}")
        log.warning(
            "the owner's ledger has gone back and forks at entry %d, as after a restored backup; "
            "following it, and keeping the old copy as %s",
            kept,
            aside,
        )
        os.truncate(self._path, end)
        while self._tip != digest:
            self._places.popitem()
        # The bans are rebuilt: all are lifted, and those from before the fork are noted again.
        lifted = [Event("returned", event.key, pardoned=True) for _, event in self._rulings]
        self._rulings = [(number, event) for number, event in self._rulings if number < kept]
        events = (*lifted, *(event for _, event in self._rulings))
        self._bans.note(LedgerEntry(kept, digest, 0, events))
        forks = self._path.parent.glob(f"{self._path.name}.forked-*")
        for path in sorted(forks, key=lambda each: each.stat().st_mtime_ns)[:-_MAX_FORKS_KEPT]:
            path.unlink()

    def _copy_aside(self, ending: str) -> Path:
        aside = self._path.with_name(f"{self._path.name}.{ending}")
        with self._path.open("rb") as source, writing_atomically(aside) as target:
            shutil.copyfileobj(source, target)
        return aside


def _framed(raw: bytes) -> bytes:
    return len(raw).to_bytes(_LENGTH_SIZE) + raw


def _records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while length := file.read(_LENGTH_SIZE):
            yield file.read(min(int.from_bytes(length), LedgerEntry.LIMIT + 1))
