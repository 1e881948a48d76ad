"""What must outlive the trainer, in SQLite: members, slots, public entries, and the commit.

Members and slots are written before the reply that tells of them, and are never taken back. So no
credit is lost, and no slot is filled twice. The commit names the saved weights and optimizer, and
makes the groups that were consumed up to its step final. Later ones are forgotten on a resume.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from node.errors import UserError
from node.protocol.fields import encode
from trainer.pool.members import Member, Pool
from trainer.rollouts.batches import AcceptedGroup
from trainer.rollouts.slots import Slots

_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE members (key TEXT PRIMARY KEY, member BLOB NOT NULL);
CREATE TABLE slots (step INTEGER, key TEXT, filled INTEGER NOT NULL, PRIMARY KEY (step, key));
CREATE TABLE trained (key TEXT, made_for INTEGER, slot INTEGER, step INTEGER NOT NULL,
                      PRIMARY KEY (key, made_for, slot));
CREATE TABLE entries (number INTEGER PRIMARY KEY, entry BLOB NOT NULL);
CREATE TABLE progress (only INTEGER PRIMARY KEY CHECK (only = 0), progress BLOB NOT NULL);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class Progress(msgspec.Struct):
    """`saved` is the committed step, and `signed` the last for which a manifest may exist.

    `versions` are the published manifests from the base on.
    """

    saved: int = 0
    signed: int = -1
    epoch: int = 0
    versions: list[str] = []


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._db = sqlite3.connect(path)
            ((version,),) = self._db.execute("PRAGMA user_version")
            if version > _VERSION:
                raise UserError(f"{path} has format {version}, from a newer release; upgrade")
            self._db.execute("PRAGMA journal_mode = WAL")
            if not version:
                self._db.executescript(_SCHEMA)
            row = self._db.execute("SELECT progress FROM progress").fetchone()
        except sqlite3.Error as error:
            raise UserError(f"cannot open {path} ({error}); restore it from a backup") from error
        self.progress = msgspec.msgpack.decode(row[0], type=Progress) if row else Progress()

    def close(self) -> None:
        self._db.close()

    def restore(self, pool: Pool, slots: Slots) -> None:
        """Go back to the commit, and fill these with all that is known."""
        with self._writing(durable=True):
            self._db.execute("DELETE FROM trained WHERE step > ?", (self.progress.saved,))
        trained = dict(self._db.execute("SELECT key, COUNT(*) FROM trained GROUP BY key"))
        for key, stored in self._db.execute("SELECT key, member FROM members ORDER BY rowid"):
            member = msgspec.msgpack.decode(stored, type=Member)
            member.counts["trained_on"] = trained.get(key, 0)
            pool.take_back(member)
        for step, key, filled in self._db.execute("SELECT step, key, filled FROM slots"):
            slots.fill(key, step, range(filled))
            slots.allowed[step] = max(slots.allowed[step], filled)
        slots.edited.clear()

    def record(self, pool: Pool, slots: Slots) -> None:
        """Write what has been edited."""
        if pool.edited or slots.edited:
            filled = [(step, key, count) for (step, key), count in slots.edited.items()]
            with self._writing_members(pool, durable=False):
                self._db.executemany("REPLACE INTO slots VALUES (?, ?, ?)", filled)
            slots.edited.clear()

    def append(self, number: int, entry: bytes, pool: Pool) -> None:
        """A public entry, with the members that it tells of. Two of one number would be a fork."""
        with self._writing_members(pool, durable=True):
            self._db.execute("INSERT INTO entries VALUES (?, ?)", (number, entry))

    def entries(self) -> Iterator[bytes]:
        return (entry for (entry,) in self._db.execute("SELECT entry FROM entries ORDER BY number"))

    def consume(self, step: int, batch: Iterable[AcceptedGroup]) -> None:
        """These groups made the policy of this step. The primary key refuses a second use."""
        rows = [(accepted.key, accepted.step, accepted.group.slot, step) for accepted in batch]
        with self._writing(durable=False):
            self._db.executemany("INSERT INTO trained VALUES (?, ?, ?, ?)", rows)

    def trained(self) -> Iterator[tuple[str, int, int]]:
        """The key, step and slot of each group in the weights."""
        return self._db.execute("SELECT key, made_for, slot FROM trained")

    def advance(self, **changes: object) -> None:
        """Change `progress`. This, and all that was written before, survives a power cut."""
        progress = msgspec.structs.replace(self.progress, **changes)
        with self._writing(durable=True):
            self._db.execute("REPLACE INTO progress VALUES (0, ?)", (encode(progress),))
            # No resume goes back before the commit, so no such slot is ever opened again.
            self._db.execute("DELETE FROM slots WHERE step < ?", (progress.saved,))
        self.progress = progress

    @contextmanager
    def _writing_members(self, pool: Pool, durable: bool) -> Iterator[None]:
        """The edited members go into the block's transaction."""
        members = [(key, encode(pool.members[key])) for key in pool.edited]
        with self._writing(durable):
            self._db.executemany("REPLACE INTO members VALUES (?, ?)", members)
            yield
        pool.edited.clear()

    @contextmanager
    def _writing(self, durable: bool) -> Iterator[None]:
        try:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot write {self._path}: {error}") from error
