"""Tickets to an owner's runs, and the RPC by which a node shows that it has one."""

import base64
import hmac
import zlib
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from node.errors import Refused, UserError
from node.protocol.envelope import Record
from node.protocol.fields import Count, Digest, KiB, Name, decode, encode

SECRET_SIZE = 16
#: How many ways into the DHT a ticket names. Each makes it about 130 characters longer.
MAX_BOOTSTRAPS = 3
#: Takes the place of --ticket, which other users of a machine can read in its list of processes.
TICKET_VARIABLE = "INTELLECT_TICKET"

_PREFIX = "intellect1"
_MAX_LENGTH = 4 * KiB
_Owner = Annotated[bytes, Meta(min_length=32, max_length=32)]
_Secret = Annotated[bytes, Meta(min_length=SECRET_SIZE, max_length=SECRET_SIZE)]
_Bootstraps = Annotated[tuple[str, ...], Meta(max_length=MAX_BOOTSTRAPS)]


@dataclass(frozen=True)
class Ticket:
    """An owner's key, where to find it, and a secret that is never sent."""

    owner: str
    bootstraps: tuple[str, ...]
    secret: bytes = field(repr=False)

    def proof(self, key: str) -> str:
        """That the node with this key has the ticket. It is of no use to any other key."""
        message = b"intellect-node/ticket\0" + bytes.fromhex(self.owner + key)
        return hmac.digest(self.secret, message, "sha256").hex()

    def text(self) -> str:
        """Only letters and digits, so that a chat leaves it alone and a double click takes it."""
        content = encode((bytes.fromhex(self.owner), self.bootstraps, self.secret))
        return _PREFIX + base64.b32encode(content + _checksum(content)).decode().rstrip("=").lower()


def read_ticket(text: str) -> Ticket:
    """The breaks that a mail program has put in are passed over. No message repeats the text."""
    letters = "".join(text[: _MAX_LENGTH + 1].split()).lower()
    if not letters.startswith(_PREFIX) or len(text) > _MAX_LENGTH:
        raise UserError(f"that is not a ticket; one is a single long word that opens {_PREFIX}")
    letters = letters.removeprefix(_PREFIX)
    try:
        data = base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)
        content = data[:-4]
        if _checksum(content) == data[-4:]:
            owner, bootstraps, secret = decode(content, tuple[_Owner, _Bootstraps, _Secret])
            return Ticket(owner.hex(), bootstraps, secret)
    except (ValueError, Refused):
        pass
    raise UserError("the ticket is cut short or mistyped; copy the whole of it again")


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


class Join(Record, frozen=True):
    """Asks for a run's record and head, and for the invite that its peers want to see.

    A member needs no `proof` of a ticket. It takes no place in the pool until its first heartbeat.
    """

    KIND = "join"
    LIMIT = 1 * KiB

    protocol: Count
    name: Name
    proof: Digest | None = None
