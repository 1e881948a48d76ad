"""A daemon's folder: its key, what it remembers, and the lock that keeps a second daemon out."""

import fcntl
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO, ClassVar

import msgspec
import platformdirs

from node.errors import UserError
from node.protocol.envelope import Key
from node.runtime.files import write_atomically, writing_atomically
from node.runtime.migration import migrate, needs_migration
from node.runtime.scratch import clear_leftovers
from node.runtime.sequences import Sequences, Stored
from node.runtime.stored import Damaged, read_or_set_aside
from node.runtime.stored import read_json as read_json

MAX_REMEMBERED = 32
_MEMORY_FILE = "home.json"
_COUNT_FILE = "sequence.json"
_MEMORY_VERSION = 2


class _KeyFile(msgspec.Struct):
    """A key as it is stored."""

    IF_DAMAGED: ClassVar[str] = (
        "restore it from a backup, or move it away to give up this key with its runs and credit"
    )

    seed: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    version: int = 1


class _Memory(msgspec.Struct):
    """What `home.json` holds. `reserved` is a second copy of the count."""

    reserved: Stored = 0
    bootstraps: list[str] = []
    peers: list[str] = []
    run: str | None = None
    port: int = 0
    dashboard_port: int = 0
    version: int = _MEMORY_VERSION


class _Count(msgspec.Struct):
    """What `sequence.json` holds. No sequence number above this has been given out."""

    reserved: Stored = 0
    version: int = 1


def default_home(command: str) -> Path:
    return platformdirs.user_data_path("intellect-node") / command


def remembered_bootstraps(home: Path) -> list[str]:
    return _peek(home).bootstraps


def remembered_run(home: Path) -> str | None:
    return _peek(home).run


def key_of(home: Path) -> Key:
    """The home's key, also while a daemon has the home. A home with no key yet is given one."""
    if stored := read_json(home.expanduser() / "key.json", _KeyFile):
        return Key(stored.seed)
    with Home(home) as opened:
        return opened.key


def _peek(home: Path) -> _Memory:
    """What the home remembers, read without its lock."""
    with suppress(Damaged):
        return read_json(home.expanduser() / _MEMORY_FILE, _Memory, _MEMORY_VERSION) or _Memory()
    return _Memory()


def merge_peers(newer: Iterable[str], older: Iterable[str]) -> list[str]:
    """Each peer's newest address, newest first. An outage must not make a node forget the rest."""
    addresses: dict[str, str] = {}
    for address in (*newer, *older):
        addresses.setdefault(_peer_id(address), address)
    return list(addresses.values())[:MAX_REMEMBERED]


def _peer_id(address: str) -> str:
    return address.rpartition("/p2p/")[2]


def is_in_use(home: Path) -> bool:
    try:
        with (home / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def bring_up_to_date(home: Path) -> None:
    """Migrates a home, for a command that reads it without holding it."""
    if not needs_migration(home):
        return
    try:
        with (home / "lock").open("ab") as lock:
            _take(lock, home, "if that is an earlier release, stop it and start it with this one")
            migrate(home)
    except OSError as error:
        raise UserError(
            f"cannot bring {home} up to date ({error.strerror}); copy it to where it can be written"
        ) from error


def _take(lock: BinaryIO, home: Path, advice: str = "stop it or pass another --home") -> None:
    for _ in range(5):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.02)  # `is_in_use` holds the lock for an instant.
    raise UserError(f"the home {home} is in use by another process; {advice}")


class Home:
    """A daemon's folder, locked for as long as the daemon runs.

    The kernel frees the lock however the daemon ends. `clock` gives the time of day in nanoseconds.
    """

    def __init__(self, path: Path, clock: Callable[[], int] = time.time_ns) -> None:
        self.path = path.expanduser().absolute()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (self.path / "lock").open("ab")
        except OSError as error:
            raise UserError(f"cannot use {path} as a home: {error.strerror}") from error
        try:
            _take(self._lock, self.path)
            clear_leftovers(self.path, deep=True)
            self.key = self.load_key("key")
            migrate(self.path)
            memory = read_or_set_aside(self.path / _MEMORY_FILE, _Memory, _MEMORY_VERSION)
            self._memory = memory or _Memory()
            self._is_apart = False
            self._sequences = Sequences(self._stored_count(), clock(), self._store_count)
        except BaseException:
            self._lock.close()
            raise

    def __enter__(self) -> "Home":
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def load_key(self, name: str) -> Key:
        """The key of this name, made on first use and readable by its owner alone."""
        path = self.path / f"{name}.json"
        if stored := read_json(path, _KeyFile):
            path.chmod(0o600)
            return Key(stored.seed)
        key = Key()
        write_atomically(path, msgspec.json.encode(_KeyFile(key.seed)), mode=0o600)
        return key

    def next_sequence(self) -> int:
        """A sequence number above any that this home gave before."""
        return self._sequences.next()

    def keep_apart(self) -> None:
        """From now on, the peers and the port that it remembers are neither used nor changed."""
        self._is_apart = True

    def bootstraps(self, given: list[str]) -> list[str]:
        """The addresses given, which are remembered from now on, or else the remembered ones."""
        if given and given != self._memory.bootstraps:
            if not set(map(_peer_id, given)) & set(map(_peer_id, self._memory.bootstraps)):
                self._memory.peers = []  # They may belong to another network.
            self._memory.bootstraps = given
            self._save()
        return self._memory.bootstraps

    @property
    def peers(self) -> list[str]:
        """Peers of the DHT, to rejoin through when no bootstrap answers."""
        return [] if self._is_apart else self._memory.peers

    @property
    def run(self) -> str | None:
        """The run that was joined last."""
        return self._memory.run

    @property
    def port(self) -> int:
        """Where a trainer's DHT listened last, or 0."""
        return 0 if self._is_apart else self._memory.port

    @property
    def dashboard_port(self) -> int:
        """Where a trainer's dashboard was last, or 0. A page that is still open looks there."""
        return self._memory.dashboard_port

    def remember_dashboard_port(self, port: int) -> None:
        self._memory.dashboard_port = port
        self._save()

    def remember_port(self, port: int) -> None:
        if not self._is_apart:
            self._memory.port = port
            self._save()

    def remember_peers(self, peers: list[str]) -> None:
        if self._is_apart:
            return
        known = self._memory.peers
        self._memory.peers = merge_peers(peers, self._memory.peers)
        if set(known) != set(self._memory.peers):
            with suppress(OSError), writing_atomically(self.path / _MEMORY_FILE) as file:
                file.write(msgspec.json.encode(self._memory))  # Not worth a wait for room.

    def remember_run(self, run_id: str) -> None:
        self._memory.run = run_id
        self._save()

    def _stored_count(self) -> int:
        count = (read_or_set_aside(self.path / _COUNT_FILE, _Count) or _Count()).reserved
        return max(count, self._memory.reserved)

    def _store_count(self, count: int) -> None:
        write_atomically(self.path / _COUNT_FILE, msgspec.json.encode(_Count(count)))
        self._memory.reserved = count
        self._save()

    def _save(self) -> None:
        write_atomically(self.path / _MEMORY_FILE, msgspec.json.encode(self._memory))
