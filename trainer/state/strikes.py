"""The strikes that have slashed nobody so far, on disk, for the evidence of a later slash."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import field

from node.errors import NoRoom, Refused, Unavailable
from node.proof.evidence import MAX_EARLIER_STRIKES, MAX_EVIDENCE_SIZE, Accusation, Evidence
from node.protocol.fields import Fields, GiB, decode, encode
from node.runtime.files import write_atomically
from trainer.pool.membership.member import Member

# Of all keys together. Honest keys have marginal groups too, and never come to a slash.
_MAX_STRIKES = 1024
_MAX_STRIKES_SIZE = 2 * GiB
ANY_DIGEST = "[0-9a-f]" * 64

log = logging.getLogger(__name__)


class DraftEvidence(Fields, frozen=True):
    """Evidence whose accusation is not signed: the owner accuses only a key that it slashes."""

    accusation: Accusation = field(name="charge")
    evidence: Evidence
    version: Literal[1] = 1


@dataclass(frozen=True, order=True)
class _StoredDraft:
    """A draft on disk, as its name describes it."""

    number: int
    key: str
    manifest: str
    path: Path


class StrikeFiles:
    """The drafts of strikes that may yet add up to a slash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._members: dict[str, Member] = {}

    def add(self, member: Member, manifest: str, draft: DraftEvidence) -> None:
        key = member.invite.key
        self._members[key] = member
        number = 1 + max((each.number for each in self.ranked()), default=0)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / f"{number:016}-{key}-{manifest}", encode(draft))
        for each in self.of(key)[MAX_EARLIER_STRIKES:]:
            each.path.unlink()
        size = 0
        for place, each in enumerate(self.ranked()):
            size += each.path.stat().st_size
            if place >= _MAX_STRIKES or size > _MAX_STRIKES_SIZE:
                each.path.unlink()
        struck = {each.key for each in self._all()}
        self._members = {key: member for key, member in self._members.items() if key in struck}

    def clear(self, key: str) -> None:
        for each in self.of(key):
            each.path.unlink()

    def of(self, key: str) -> list[_StoredDraft]:
        """A key's files, the newest first."""
        return sorted((each for each in self._all() if each.key == key), reverse=True)

    def drafts(self, key: str) -> Iterator[DraftEvidence]:
        """A key's drafts, the newest first, less any that is damaged."""
        for each in self.of(key):
            with tolerating(f"read {each.path}"):
                with each.path.open("rb") as file:
                    draft = decode(file.read(MAX_EVIDENCE_SIZE), DraftEvidence)
                yield draft

    def ranked(self) -> list[_StoredDraft]:
        """Those most worth their room first: of the key that is nearest a slash, and the newest."""
        scores = {key: member.trust.score for key, member in self._members.items()}
        return sorted(self._all(), key=lambda each: (scores.get(each.key, 0), each), reverse=True)

    def _all(self) -> Iterator[_StoredDraft]:
        for path in self.folder.glob(f"{'[0-9]' * 16}-{ANY_DIGEST}-{ANY_DIGEST}"):
            number, key, manifest = path.name.split("-")
            yield _StoredDraft(int(number), key, manifest, path)


@contextmanager
def tolerating(what: str) -> Iterator[None]:
    """Logs a failure of the block, and goes on: a run can do without what it only keeps."""
    try:
        yield
    except (OSError, NoRoom, Refused, Unavailable) as error:
        log.warning("could not %s: %s", what, error)
