"""A daemon's folder: its key, what it remembers, and the lock that keeps a second daemon out."""

import fcntl
import time
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import platformdirs

from node.errors import UserError
from node.protocol.envelope import Key
from node.runtime.files import write_atomically

S = TypeVar("S", bound=msgspec.Struct)


class _Version(msgspec.Struct):
    version: int


class _KeyFile(msgspec.Struct):
    seed: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    version: int = 1


class _Memory(msgspec.Struct):
    starts: int = 0
    bootstraps: list[str] = []
    peers: list[str] = []
    run: str | None = None
    version: int = 1


def default_home(command: str) -> Path:
    return platformdirs.user_data_path("intellect-node") / command


def read_json(path: Path, shape: type[S], version: int = 1) -> S | None:
    """A versioned file of ours, or None if it is absent. A damaged one is never replaced."""
    try:
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_Version).version) > version:
            raise UserError(f"{path} has format {found}, from a newer release; upgrade this one")
        return msgspec.json.decode(data, type=shape)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is damaged ({error}); restore it or move it away") from error


def remembered_bootstraps(home: Path) -> list[str]:
    return (read_json(home.expanduser() / "home.json", _Memory) or _Memory()).bootstraps


def is_in_use(home: Path) -> bool:
    try:
        with (home / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class Home:
    """Held for as long as the daemon runs. The kernel frees the lock however the daemon ends."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (self.path / "lock").open("ab")
        except OSError as error:
            raise UserError(f"cannot use {path} as a home: {error.strerror}") from error
        try:
            self._take_lock()
            self.key = self.load_key("key")
            self._memory = read_json(self.path / "home.json", _Memory) or _Memory()
            self._memory.starts += 1
            self._save()
        except BaseException:
            self._lock.close()
            raise
        self._signed = 0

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
        """Greater than any that this home gave before, whatever the clock says."""
        self._signed += 1
        return self._memory.starts << 32 | self._signed

    def bootstraps(self, given: list[str]) -> list[str]:
        """The addresses given, which are remembered from now on, or else the remembered ones."""
        if given and given != self._memory.bootstraps:
            self._memory.bootstraps, self._memory.peers = given, []
            self._save()
        return self._memory.bootstraps

    @property
    def peers(self) -> list[str]:
        """Of the DHT, to rejoin through when no bootstrap answers."""
        return self._memory.peers

    @property
    def run(self) -> str | None:
        """The run that was joined last."""
        return self._memory.run

    def remember_peers(self, peers: list[str]) -> None:
        if peers and set(peers) != set(self._memory.peers):
            self._memory.peers = peers
            self._save()

    def remember_run(self, run_id: str) -> None:
        self._memory.run = run_id
        self._save()

    def _take_lock(self) -> None:
        for _ in range(5):
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.02)  # `is_in_use` holds the lock for an instant.
        raise UserError(
            f"the home {self.path} is in use by another process; stop it or pass another --home"
        )

    def _save(self) -> None:
        write_atomically(self.path / "home.json", msgspec.json.encode(self._memory))
