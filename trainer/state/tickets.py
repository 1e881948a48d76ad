"""The tickets of an owner's home, and the keys that have joined with them.

They outlast any run, so that members follow the owner from one to the next. The owner's commands
and a running trainer share the database, and so `invite` and `revoke` take effect at once.
"""

import hmac
import json
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from node import commands
from node.errors import Refused, UserError
from node.protocol.tickets import MAX_BOOTSTRAPS, SECRET_SIZE, Ticket
from trainer.pool.membership.admission_limits import MAX_MEMBERS

TICKETS_FILE = "tickets.db"
#: A proof names no ticket, so each is tried in turn.
MAX_TICKETS = 1000
_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS tickets (
    id INTEGER PRIMARY KEY, secret BLOB NOT NULL, is_standing INTEGER NOT NULL,
    certifies INTEGER NOT NULL, most_uses INTEGER, expires REAL,
    uses INTEGER NOT NULL DEFAULT 0, is_revoked INTEGER NOT NULL DEFAULT 0);
CREATE TABLE IF NOT EXISTS holders (
    key TEXT PRIMARY KEY, name TEXT NOT NULL, ticket INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS directions (only INTEGER PRIMARY KEY CHECK (only = 0), value TEXT);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Directions:
    """What a friend needs beside a secret: where the trainer last was, and its run's options."""

    bootstraps: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    def line_with(self, ticket: Ticket) -> str:
        return commands.join("--ticket", ticket.text(), *self.options)


@dataclass(frozen=True)
class Issued:
    """A ticket as its owner keeps it.

    The standing ticket is the one that the trainer prints at each start.
    """

    id: int
    secret: bytes = field(repr=False)
    is_standing: bool
    certifies: bool
    most_uses: int | None
    expires: float | None
    uses: int
    is_revoked: bool

    def state(self, now: float) -> str:
        if self.is_revoked:
            return "revoked"
        if self.most_uses is not None and self.uses >= self.most_uses:
            return "used up"
        return "expired" if self.expires is not None and now >= self.expires else "valid"


@dataclass(frozen=True)
class Holder:
    """A key that has joined with a ticket."""

    key: str
    name: str
    ticket: int
    is_certified: bool


class Tickets:
    """The database of a home's tickets. `owner` is the home's key, and `clock` the time of day."""

    def __init__(self, home: Path, owner: str, clock: Callable[[], float] = time.time) -> None:
        self.owner = owner
        self._path = home / TICKETS_FILE
        self._clock = clock
        self._path.touch(mode=0o600)
        self._path.chmod(0o600)
        self._db = sqlite3.connect(self._path, isolation_level=None)
        with self._naming_errors():
            ((version,),) = self._db.execute("PRAGMA user_version")
            if version > _VERSION:
                raise UserError(f"{self._path} has format {version}, from a newer release; upgrade")
            if not version:
                self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    @property
    def directions(self) -> Directions | None:
        """None before the trainer's first start."""
        rows = self._select("value FROM directions")
        if not rows:
            return None
        bootstraps, options = json.loads(rows[0][0])
        return Directions(tuple(bootstraps), tuple(options))

    def give_directions(self, directions: Directions) -> None:
        value = json.dumps([directions.bootstraps[:MAX_BOOTSTRAPS], directions.options])
        with self._writing():
            self._db.execute("INSERT OR REPLACE INTO directions VALUES (0, ?)", (value,))

    def ticket(self, issued: Issued) -> Ticket:
        return Ticket(self.owner, (self.directions or Directions()).bootstraps, issued.secret)

    def issued(self) -> list[Issued]:
        return [Issued(*row) for row in self._select("* FROM tickets ORDER BY id")]

    def holders(self) -> list[Holder]:
        query = "key, name, ticket, certifies FROM holders JOIN tickets ON ticket = id"
        return [Holder(*row) for row in self._select(f"{query} ORDER BY holders.rowid")]

    def standing(self) -> Issued:
        """The standing ticket, which is the same at every start, until it is revoked."""
        kept = (each for each in self.issued() if each.is_standing and not each.is_revoked)
        if found := next(kept, None):
            return found
        return self._add(standing=True, certifies=False, uses=None, expires=None)

    def issue(
        self, certifies: bool = False, uses: int | None = None, seconds: float | None = None
    ) -> Issued:
        if sum(each.state(self._clock()) == "valid" for each in self.issued()) >= MAX_TICKETS:
            raise UserError(f"this home has its limit of {MAX_TICKETS} valid tickets; revoke some")
        expires = None if seconds is None else self._clock() + seconds
        uses = 1 if certifies else uses
        return self._add(standing=False, certifies=certifies, uses=uses, expires=expires)

    def revoke(self, number: int) -> None:
        with self._writing():
            self._db.execute("UPDATE tickets SET is_revoked = 1 WHERE id = ?", (number,))

    def dismiss(self, key: str) -> None:
        """Forgets a key, which then needs a ticket again for any later run."""
        with self._writing():
            self._db.execute("DELETE FROM holders WHERE key = ?", (key,))

    def redeem(self, key: str, name: str, proof: str) -> Holder:
        """Raises `Refused` unless the proof is of a valid ticket, or of the one that it joined by.

        A key uses a ticket once, however often it shows it.
        """
        with self._writing():
            issued = self._proved_by(key, proof)
            held = self._select("ticket, certifies FROM holders JOIN tickets ON ticket = id", key)
            if held:
                ticket, is_certified = held[0]
                if ticket == issued.id or is_certified or not issued.certifies:
                    return Holder(key, name, ticket, is_certified)
            state = issued.state(self._clock())
            if state != "valid":
                raise Refused("ticket", f"this ticket is {state}; ask the run's owner for another")
            if not held and self._select("COUNT(*) FROM holders")[0][0] >= MAX_MEMBERS:
                raise Refused("pool-full", f"the owner has its limit of {MAX_MEMBERS} members")
            self._db.execute("UPDATE tickets SET uses = uses + 1 WHERE id = ?", (issued.id,))
            self._db.execute("REPLACE INTO holders VALUES (?, ?, ?)", (key, name, issued.id))
            return Holder(key, name, issued.id, issued.certifies)

    def _proved_by(self, key: str, proof: str) -> Issued:
        for issued in self.issued():
            if hmac.compare_digest(Ticket(self.owner, (), issued.secret).proof(key), proof):
                return issued
        raise Refused("ticket", "the run's owner does not know this ticket; ask for another")

    def _add(
        self, standing: bool, certifies: bool, uses: int | None, expires: float | None
    ) -> Issued:
        values = (secrets.token_bytes(SECRET_SIZE), standing, certifies, uses, expires)
        with self._writing():
            self._db.execute("INSERT INTO tickets VALUES (NULL, ?, ?, ?, ?, ?, 0, 0)", values)
            return self.issued()[-1]

    def _select(self, query: str, key: str | None = None) -> list[Any]:
        with self._naming_errors():
            if key is None:
                return self._db.execute(f"SELECT {query}").fetchall()
            return self._db.execute(f"SELECT {query} WHERE key = ?", (key,)).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._naming_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot use {self._path}: {error}") from error
        except sqlite3.Error as error:
            advice = "restore it from a backup, or move it away and give out new tickets"
            raise UserError(f"{self._path} is damaged ({error}); {advice}") from error
