"""The owner's end of every RPC: it finds the handler, and sees that the reply is signed."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from node.errors import Refused
from node.protocol.envelope import RunKey, kind_of
from node.protocol.fields import MAX_SENTENCE, digest_of, encode
from node.protocol.pool import Acknowledgement, Message, Refusal, open_message

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IncomingRpc:
    """An RPC whose `record` is not yet verified. `subnet` is the sender's, by its relay's word."""

    record: bytes
    files: tuple[bytes, ...]
    subnet: str


Handler = Callable[[IncomingRpc], Awaitable[Message]]


class Dispatch:
    """Gives each RPC to the handler of its kind. `save` writes what a reply is about to tell of."""

    def __init__(
        self, key: RunKey, handlers: Mapping[str, Handler], save: Callable[[], None] = lambda: None
    ) -> None:
        self._key = key
        self._handlers = handlers
        self._save = save

    async def answer(self, data: bytes, subnet: str = "") -> bytes:
        """Whatever a stranger sends gets a signed reply, if only a refusal."""
        raw = data
        try:
            message = open_message(data)
            raw = message.records[0] if message.records else b""
            kind = kind_of(raw)
            if kind not in self._handlers:
                raise Refused("wrong-kind", f"this run takes no {kind[:32]!r} calls")
            reply = await self._handlers[kind](IncomingRpc(raw, message.files, subnet))
        except Refused as refusal:
            log.info("refused a call: %s", refusal)
            body = Refusal(digest_of(raw), refusal.reason, refusal.detail[:MAX_SENTENCE])
            reply = Message((self._key.sign(body).raw,))
        if not reply.records:  # Any relay could make up an empty reply, and swallow the call.
            reply = Message((self._key.sign(Acknowledgement(digest_of(raw))).raw,))
        self._save()
        return encode(reply)
