"""What must outlive the trainer, in SQLite: the pool, waiting groups, the ledger, the commit.

Members, slots and waiting groups are written together, before the reply that tells of them, and are
never taken back. So no credit is lost, and no slot is filled twice. The commit names the saved
weights, and makes final the groups that went into them. Later ones are forgotten on a resume.
"""

import dataclasses
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from node.errors import DiskFull, Unavailable, UserError
from node.proof.group_files import GroupFiles
from node.protocol.envelope import verify
from node.protocol.fields import encode
from node.protocol.findings import Check
from node.protocol.ledger import COUNTS
from node.protocol.pool import Invite, Submission
from node.protocol.run import Policy
from node.runtime.disk import block_for_room, try_a_write
from node.runtime.hardware import is_on_network
from trainer.pool.batches import AcceptedGroup
from trainer.pool.groups import GroupState, PendingSubmission
from trainer.pool.membership.member import Member
from trainer.pool.pipeline import DurableState, Pipeline

_VERSION = 2
_SCHEMA = f"""
BEGIN;
CREATE TABLE members (key TEXT PRIMARY KEY, member BLOB NOT NULL);
CREATE TABLE slots (step INTEGER, key TEXT, filled INTEGER NOT NULL, PRIMARY KEY (step, key));
CREATE TABLE trained (key TEXT, made_for INTEGER, slot INTEGER, step INTEGER NOT NULL,
                      PRIMARY KEY (key, made_for, slot));
CREATE TABLE entries (number INTEGER PRIMARY KEY, entry BLOB NOT NULL);
CREATE TABLE progress (only INTEGER PRIMARY KEY CHECK (only = 0), progress BLOB NOT NULL);
CREATE TABLE allowances (step INTEGER, key TEXT, allowed INTEGER NOT NULL, PRIMARY KEY (step, key));
CREATE TABLE submissions (digest TEXT PRIMARY KEY, record BLOB NOT NULL, parquet BLOB NOT NULL);
CREATE TABLE waiting (digest TEXT PRIMARY KEY, state BLOB NOT NULL);
PRAGMA user_version = {_VERSION};
COMMIT;
"""
# Slots are kept for this many steps before the commit, which is beyond any `max_staleness`.
_KEPT_STEPS = 32


class RunPosition(msgspec.Struct):
    """How far a run has come.

    `saved` is the committed step, and `signed` the last for which a manifest may exist.
    `versions` are the published manifests from the base on.
    """

    saved: int = 0
    signed: int = -1
    epoch: int = 0
    versions: list[str] = []
    #: The first step whose slots are all known.
    slots_from: int = 0


class _Waiting(msgspec.Struct):
    """What changes of a `PendingSubmission`, apart from its file so that this is written once."""

    invite: Invite
    doubt: str
    #: By slot: None while a group awaits its verdict, and then the validator that accepted it.
    kept: dict[int, str | None]
    logprobs: dict[int, bytes] = {}
    setup: str | None = None
    is_practice: bool = False
    doubted_check: Check = Check.NONE


_Statements = Callable[[], object]


class _Unwritten(DiskFull, Unavailable):
    """The owner has ended the wait for room. A member's call gets no reply, and is made again."""


class Database:
    """One run's SQLite file. `progress` is always what it holds."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_closed = False
        self._lack = ""
        try:
            self._db = self._connect()
            ((version,),) = self._db.execute("PRAGMA user_version")
            if version > _VERSION:
                raise UserError(f"{path} has format {version}, from a newer release; upgrade")
            # WAL's index is shared memory, which a reader on another machine would not see.
            self._db.execute(f"PRAGMA journal_mode = {'DELETE' if is_on_network(path) else 'WAL'}")
            if not version:
                self._db.executescript(_SCHEMA)
            elif version < _VERSION:
                raise sqlite3.DatabaseError("its contents could not be migrated")
            row = self._db.execute("SELECT progress FROM progress").fetchone()
        except sqlite3.Error as error:
            _raise_if_full(path, error)
            raise UserError(f"cannot open {path} ({error}); restore it from a backup") from error
        self.progress = msgspec.msgpack.decode(row[0], type=RunPosition) if row else RunPosition()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path)

    def close(self) -> None:
        self._is_closed = True
        self._db.close()

    def resume(self, pipeline: Pipeline, policies: Iterable[Policy], files: GroupFiles) -> None:
        """Go back to the commit, whose policy is the last of these, and fill a new pipeline."""
        state = pipeline.durable
        self.advance()
        forget = "DELETE FROM trained WHERE step > ?"
        self._write(partial(self._db.execute, forget, (self.progress.saved,)), durable=True)
        state.pool.take_back(self._members())
        for step, key, filled in self._db.execute("SELECT step, key, filled FROM slots"):
            state.slots.fill(key, step, filled)
        for step, key, allowed in self._db.execute("SELECT step, key, allowed FROM allowances"):
            state.slots.allow(key, step, allowed)
        state.slots.edited.clear()
        waiting = (
            # A file without proofs was taken in only from a key that was trusted then.
            (each, files.read(each.parquet, each.record.body.slots, is_trusted=True))
            for each in self._waiting()
        )
        pipeline.resume(policies, self.progress.slots_from, waiting)

    def _members(self) -> Iterator[Member]:
        trained = dict(self._db.execute("SELECT key, COUNT(*) FROM trained GROUP BY key"))
        for key, stored in self._db.execute("SELECT key, member FROM members ORDER BY rowid"):
            member = msgspec.msgpack.decode(stored, type=Member)
            member.counts["trained_on"] = trained.get(key, 0)
            yield member

    def _waiting(self) -> Iterator[PendingSubmission]:
        query = "SELECT record, parquet, state FROM submissions JOIN waiting USING (digest)"
        for raw, parquet, stored in self._db.execute(f"{query} ORDER BY submissions.rowid"):
            waiting = msgspec.msgpack.decode(stored, type=_Waiting)
            yield PendingSubmission(
                record=verify(raw, Submission, run=None),
                invite=waiting.invite,
                parquet=parquet,
                setup=waiting.setup,
                is_practice=waiting.is_practice,
                doubt=waiting.doubt,
                doubted_check=waiting.doubted_check,
                states=dict.fromkeys(waiting.kept, GroupState.RECEIVED),
                accepted_by={slot: key for slot, key in waiting.kept.items() if key is not None},
                logprobs=waiting.logprobs,
            )

    def take_over(self, earlier: "Database") -> None:
        """Copy another run's commit, members and bans, for a successor whose ledger begins anew.

        Counts carry over only where the other's ledger has yet to tell of them.
        """

        def write() -> None:
            for member in earlier._members():
                untold = {n: member.counts.get(n, 0) - member.sealed.get(n, 0) for n in COUNTS}
                anew = dataclasses.replace(member, counts=untold, sealed={}, receipts={})
                anew.furthest, anew.earlier_graders = (0, 0), None
                self._write_member(member.invite.key, anew)

        self._write(write, durable=True)
        self.advance(saved=earlier.progress.saved, slots_from=earlier.progress.saved)

    def record(self, state: DurableState) -> None:
        """Write what has been edited."""
        if state.is_edited:
            self._write_with_edits(lambda: None, state, durable=False)

    def append(self, number: int, entry: bytes, state: DurableState) -> None:
        """A public entry, with the members that it tells of. Two of one number would be a fork."""
        insert = partial(self._db.execute, "INSERT INTO entries VALUES (?, ?)", (number, entry))
        self._write_with_edits(insert, state, durable=True)

    def entries(self) -> Iterator[bytes]:
        return (entry for (entry,) in self._db.execute("SELECT entry FROM entries ORDER BY number"))

    def consume(self, step: int, batch: Iterable[AcceptedGroup], state: DurableState) -> None:
        """These groups made the policy of this step. The primary key refuses a second use."""
        rows = [(accepted.key, accepted.step, accepted.group.slot, step) for accepted in batch]
        for key, *_ in rows:
            state.pool.edit(key).count(trained_on=1)
        insert = partial(self._db.executemany, "INSERT INTO trained VALUES (?, ?, ?, ?)", rows)
        self._write_with_edits(insert, state, durable=False)

    def trained(self) -> Iterator[tuple[str, int, int]]:
        """The key, step and slot of each group in the weights."""
        return self._db.execute("SELECT key, made_for, slot FROM trained")

    def advance(self, earliest: int | None = None, **changes: Any) -> None:
        """Change `progress`. This, and all that was written before, survives a power cut.

        With a new commit, `earliest` is an older one to which the run may yet go back.
        """
        progress = msgspec.structs.replace(self.progress, **changes)
        earliest = changes.get("saved", 0) if earliest is None else earliest
        progress.slots_from = max(progress.slots_from, earliest - _KEPT_STEPS)

        def write() -> None:
            self._db.execute("REPLACE INTO progress VALUES (0, ?)", (encode(progress),))
            for table in ("slots", "allowances"):
                self._db.execute(f"DELETE FROM {table} WHERE step < ?", (progress.slots_from,))

        self._write(write, durable=True)
        self.progress = progress

    def _write_with_edits(self, more: _Statements, state: DurableState, durable: bool) -> None:
        """All edits go into the same transaction, as credit and its cause belong together."""
        pool, slots = state.pool, state.slots

        def write() -> None:
            for key in pool.edited:
                self._write_member(key, pool.members.get(key))
            for step, key in slots.edited:
                self._db.execute(
                    "REPLACE INTO allowances VALUES (?, ?, ?)",
                    (step, key, slots.allowed(key, step)),
                )
                if filled := slots.filled(key, step):
                    self._db.execute("REPLACE INTO slots VALUES (?, ?, ?)", (step, key, filled))
            for digest, submission in state.groups.edited.items():
                self._write_submission(digest, submission)
            more()

        self._write(write, durable)
        state.mark_written()

    def _write_member(self, key: str, member: Member | None) -> None:
        if member:
            self._db.execute("REPLACE INTO members VALUES (?, ?)", (key, encode(member)))
        else:
            self._db.execute("DELETE FROM members WHERE key = ?", (key,))

    def _write_submission(self, digest: str, submission: PendingSubmission) -> None:
        if not submission.states:
            for table in ("submissions", "waiting"):
                self._db.execute(f"DELETE FROM {table} WHERE digest = ?", (digest,))
            return
        waiting = _Waiting(
            invite=submission.invite,
            doubt=submission.doubt,
            kept={slot: submission.accepted_by.get(slot) for slot in submission.states},
            logprobs={n: each for n, each in submission.logprobs.items() if n in submission.states},
            setup=submission.setup,
            is_practice=submission.is_practice,
            doubted_check=submission.doubted_check,
        )
        state = encode(waiting)
        update = "UPDATE waiting SET state = ? WHERE digest = ?"
        if not self._db.execute(update, (state, digest)).rowcount:
            self._db.execute("INSERT INTO waiting VALUES (?, ?)", (digest, state))
            row = (digest, submission.record.raw, submission.parquet)
            self._db.execute("INSERT INTO submissions VALUES (?, ?, ?)", row)

    def _write(self, statements: _Statements, durable: bool) -> None:
        """On a full disk the whole trainer waits, as nothing is told before it is written."""
        if self._is_closed:  # A call that was under way gets no reply, and is made again.
            raise Unavailable("the trainer is stopping")
        if not self._lack:  # A later write would store some effects of the one that was given up.
            try:
                return block_for_room(partial(self._transact, statements, durable), self._path)
            except DiskFull as error:
                self._lack = str(error)
        raise _Unwritten(self._lack)

    def _transact(self, statements: _Statements, durable: bool) -> None:
        try:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._db:
                statements()
        except sqlite3.OperationalError as error:
            _raise_if_full(self._path, error)
            raise UserError(f"cannot write {self._path}: {error}") from error


def _raise_if_full(path: Path, error: sqlite3.Error) -> None:
    """SQLite gives a quota, or no room for its index, as any other failure of the disk."""
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        raise DiskFull(f"the disk of {path} is full") from error
    with suppress(OSError):
        try_a_write(path.parent)


def saved_step(path: Path) -> int:
    """The step of the commit, or 0 for a run that has never got as far as its database."""
    if not path.exists():
        return 0
    with closing(Database(path)) as database:
        return database.progress.saved
