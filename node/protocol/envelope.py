"""Keys, and the signed envelope around every record.

    version (1 byte) | length of kind (1) | kind | run (32) | signer (32) | body | signature (64)

The signature covers the exact bytes before it, so a record has one encoding and one digest, and
any peer may store and forward it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

from node.errors import Refused
from node.protocol.fields import Fields, decode, digest_of, encode, short

# Peers refuse every record of a version they don't know.
VERSION = 1
# In the `run` field of records that belong to no run, the run's own record among them.
NO_RUN = "0" * 64
_SIGNATURE_SIZE = 64


class Record(Fields, frozen=True):
    """The body of an envelope. `LIMIT` is the most bytes that the whole envelope may have."""

    KIND: ClassVar[str]
    LIMIT: ClassVar[int]


R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Signed(Generic[R]):
    """A record with the exact bytes that its `signer` signed for this `run`."""

    raw: bytes
    run: str
    signer: str
    body: R

    @cached_property
    def digest(self) -> str:
        return digest_of(self.raw)


class Key:
    """An Ed25519 key. Its public half, in hex, is a node's identity."""

    def __init__(self, seed: bytes | None = None) -> None:
        self._secret = SigningKey.generate() if seed is None else SigningKey(seed)
        self.seed = bytes(self._secret)
        self.public = bytes(self._secret.verify_key).hex()

    def sign(self, body: R, run: str = NO_RUN) -> Signed[R]:
        kind = body.KIND.encode()
        content = bytes([VERSION, len(kind)]) + kind + bytes.fromhex(run + self.public)
        content += encode(body)
        signature = self._secret.sign(_domain(body.KIND) + content).signature
        return Signed(content + signature, run, self.public, body)


@dataclass(frozen=True)
class RunKey:
    """A key that signs for one run."""

    key: Key
    run: str

    def sign(self, body: R) -> Signed[R]:
        return self.key.sign(body, self.run)


def kind_of(raw: bytes) -> str:
    """The kind that a record claims to be. Nothing is verified yet."""
    if len(raw) < 2:
        raise Refused("malformed", "the record is cut short")
    if raw[0] != VERSION:
        raise Refused("version", f"record format {raw[0]} is unknown here; upgrade intellect-node")
    return raw[2 : 2 + raw[1]].decode("ascii", "replace")


def verify(
    raw: bytes, kind: type[R], run: str | None = NO_RUN, signer: str | None = None
) -> Signed[R]:
    """Open a record of this kind, run and signer, or raise `Refused`. None admits any."""
    if len(raw) > kind.LIMIT:
        raise Refused("oversized", f"a {kind.KIND} record of {len(raw)} bytes; limit {kind.LIMIT}")
    found = kind_of(raw)
    if found != kind.KIND:
        raise Refused("wrong-kind", f"expected a {kind.KIND} record, got {found!r}")
    start = 2 + len(kind.KIND)
    content, signature = raw[:-_SIGNATURE_SIZE], raw[-_SIGNATURE_SIZE:]
    if len(content) < start + 64:
        raise Refused("malformed", f"the {kind.KIND} record is cut short")
    its_run, its_signer = content[start : start + 32], content[start + 32 : start + 64]
    try:
        VerifyKey(its_signer).verify(_domain(kind.KIND) + content, signature)
    except BadSignatureError:
        raise Refused("forged", f"the {kind.KIND} record's signature does not match") from None
    if run is not None and its_run.hex() != run:
        raise Refused("wrong-run", f"the {kind.KIND} record is for run {short(its_run.hex())}")
    if signer is not None and its_signer.hex() != signer:
        raise Refused("wrong-signer", f"the {kind.KIND} record is not signed by {short(signer)}")
    return Signed(raw, its_run.hex(), its_signer.hex(), decode(content[start + 64 :], kind))


def _domain(kind: str) -> bytes:
    # The same key signs libp2p's handshakes; the prefix keeps the two uses apart.
    return f"intellect-node/{kind}\0".encode()
