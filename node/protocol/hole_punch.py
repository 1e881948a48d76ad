"""What two nodes tell each other, through a rendezvous server, in order to connect."""

from node.protocol.envelope import Record
from node.protocol.fields import Digest, KiB, Name, PublicKey
from node.protocol.peer import Address, Port


class PunchRequest(Record, frozen=True):
    """Asks the node `to` for a link. `seen` is where the server has just seen the asker.

    With an `https_port`, the other node connects to that port of this address, and must find the
    `certificate` there. Without one, both connect to each other's `seen` at once.
    """

    KIND = "punch-request"
    LIMIT = 1 * KiB

    to: PublicKey
    nonce: Digest
    seen: Address
    certificate: Digest
    https_port: Port | None = None


class PunchReply(Record, frozen=True):
    """The answer to the `request` with this digest. With a `refusal`, it has no address."""

    KIND = "punch-reply"
    LIMIT = 1 * KiB

    request: Digest
    seen: Address | None = None
    refusal: Name = ""
