"""Signatures that cost nothing. Real ones would take most of the time of a simulation."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from node.protocol import envelope


class _Message(NamedTuple):
    signature: bytes


_SIGNED = _Message(bytes(64))


class _SigningKey:
    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self.verify_key = hashlib.sha256(seed).digest()

    def __bytes__(self) -> bytes:
        return self._seed

    def sign(self, _content: bytes) -> _Message:
        return _SIGNED


class _VerifyKey:
    def __init__(self, _public: bytes) -> None:
        pass

    def verify(self, _content: bytes, _signature: bytes) -> None:
        """No simulated machine forges another's records."""


@contextmanager
def free_signatures() -> Iterator[None]:
    """Within the block, this process signs nothing and believes everything.

    It is a patch and not a setting, so that no daemon has a way to run without signatures.
    """
    with patch.multiple(envelope, SigningKey=_SigningKey, VerifyKey=_VerifyKey):
        yield
