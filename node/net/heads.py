"""The newest head that a node has seen of its run."""

from contextlib import suppress
from pathlib import Path

from node.errors import Refused, Unavailable
from node.protocol.envelope import Signed, verify
from node.protocol.run import Head, Run, RunId
from node.runtime.concurrency import Condition
from node.runtime.files import write_atomically


def stored_owner(path: Path, run_id: str) -> str | None:
    """The key that signed the head which `Heads` keeps here."""
    with suppress(OSError, Refused):
        return verify(path.read_bytes(), Head, run_id).signer
    return None


class Heads:
    """The newest head of a run, and a way to wait for the next.

    A `path` keeps the last one, so that no peer can replay an older head after a restart.
    `is_listed` says that the run was found in the DHT, which counts until a head says otherwise.
    """

    def __init__(
        self, run: Signed[Run] | RunId, path: Path | None = None, is_listed: bool = False
    ) -> None:
        self.signed: Signed[Head] | None = None
        self.changes = Condition()
        self.is_public = is_listed
        self._run = run
        self._path = path
        self._floor = 0
        if path:
            with suppress(OSError, Refused):
                stored = self.open(path.read_bytes()).body
                self._floor = stored.sequence
                self.is_public = is_listed and stored.public

    @property
    def current(self) -> Head:
        if self.signed is None:
            raise Unavailable("no peer has given the run's head yet")
        return self.signed.body

    @property
    def sequence(self) -> int:
        """-1 before the first head."""
        return self.signed.body.sequence if self.signed else -1

    @property
    def has_finished(self) -> bool:
        return self.signed is not None and self.current.state == "finished"

    @property
    def least_next(self) -> int:
        """The lowest sequence number that a new head can have."""
        return max(self.sequence, self._floor) + 1

    def named_relays(self) -> tuple[str, ...]:
        return self.signed.body.relays if self.signed else ()

    def open(self, raw: bytes) -> Signed[Head]:
        return verify(raw, Head, self._run.digest, self._run.signer)

    def offer(self, raw: bytes) -> bool:
        """Take the head if it is the owner's and newer. Returns whether it was newer."""
        return self.take(self.open(raw))

    def take(self, head: Signed[Head]) -> bool:
        if head.body.sequence <= self.sequence or head.body.sequence < self._floor:
            return False
        is_another = not self.signed or self.current.newest != head.body.newest
        if self._path and (is_another or self.is_public != head.body.public):
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path, head.raw, durable=False)
        self.signed = head
        self.is_public = head.body.public
        self.changes.notify()
        return True

    async def after(self, sequence: int, seconds: float | None = None) -> bool:
        """Whether a head with a higher sequence number came in time."""
        return await self.changes.until(lambda: self.sequence > sequence, seconds)

    async def first(self, seconds: float | None = None) -> bool:
        return await self.after(-1, seconds)
