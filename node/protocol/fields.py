"""The bounded field types that records are made of, and the one way to decode them."""

import hashlib
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from node.errors import Refused

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

# Digests become file names and parts of URLs, so the pattern is a safety check too.
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
PublicKey = Digest
Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Name = Annotated[str, Meta(max_length=64)]
MAX_SENTENCE = 400
Sentence = Annotated[str, Meta(max_length=MAX_SENTENCE)]
TokenId = Annotated[int, Meta(ge=0, lt=1 << 24)]

Bytes = bytes | bytearray

T = TypeVar("T")


class Fields(msgspec.Struct, frozen=True):
    """A MessagePack map. Readers skip fields they don't know, so optional ones can be added."""


class Blob(Fields, frozen=True):
    """Bytes that any peer may serve under their digest."""

    digest: Digest
    size: Annotated[int, Meta(ge=1, le=64 * MiB)]

    @classmethod
    def of(cls, data: Bytes) -> "Blob":
        return cls(digest_of(data), len(data))


def digest_of(data: Bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def decode(data: bytes, shape: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise Refused("malformed", f"not a valid {shape.__name__}: {error}") from error


def short(digest: str) -> str:
    """How keys and digests appear in logs."""
    return digest[:8]
