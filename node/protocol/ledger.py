"""The public ledger: a chain of the owner's signed entries, each naming the one before by hash."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Meta

from node.errors import Refused
from node.protocol.envelope import Record, Signed, verify
from node.protocol.fields import Count, Digest, Fields, MiB, PublicKey, Sentence
from node.protocol.run import Run

MAX_EVENTS = 2048
#: The fields of an event that add up, in their order.
COUNTS = ("accepted", "rejected", "credit")


class Event(Fields, frozen=True, omit_defaults=True):
    """One thing that has happened to a key.

    The counts are what was added since the key's last event. `note` is an admitted node's name, or
    a slash's reason. `evidence` is the submission's digest.
    """

    kind: Literal["admitted", "credited", "dead", "returned", "slashed"]
    key: PublicKey
    accepted: Count = 0
    rejected: Count = 0
    credit: Count = 0
    note: Sentence = ""
    evidence: Digest | None = None
    #: On a `returned` event. It has no kind of its own, as stored ledgers hold it so.
    pardoned: bool = False


class LedgerEntry(Record, frozen=True):
    """One link of the chain. The first entry's `previous` is the run's id."""

    KIND = "ledger-entry"
    LIMIT = 4 * MiB

    number: Count
    previous: Digest
    step: Count
    events: Annotated[tuple[Event, ...], Meta(max_length=MAX_EVENTS)]


def verify_chain(run: Signed[Run], records: Iterable[bytes]) -> Iterator[Signed[LedgerEntry]]:
    previous = run.digest
    for number, raw in enumerate(records):
        entry = verify(raw, LedgerEntry, run.digest, run.signer)
        if (entry.body.number, entry.body.previous) != (number, previous):
            raise Refused("broken-chain", f"entry {number} does not follow the one before it")
        previous = entry.digest
        yield entry
