"""The owner's reply to a call, as a member checks it."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.errors import Refused
from node.protocol.envelope import R, Record, Signed, kind_of, verify
from node.protocol.pool import Refusal, open_parcel
from node.protocol.run import Run


@dataclass(frozen=True)
class Reply:
    """The owner's verified records, by kind."""

    records: dict[str, Signed[Record]]
    files: tuple[bytes, ...]

    def get(self, kind: type[R]) -> Signed[R] | None:
        return self.records.get(kind.KIND)  # type: ignore[return-value]

    def need(self, kind: type[R]) -> Signed[R]:
        if (record := self.get(kind)) is None:
            raise Refused("malformed", f"the owner's reply lacks a {kind.KIND} record")
        return record


def read_reply(
    run: Signed[Run], call: str, expected: Sequence[type[Record]], answer: bytes
) -> Reply:
    """`call` is the digest of the call's record. Raises `Refused` for what a carrier has done."""
    parcel = open_parcel(answer)
    kinds = {kind.KIND: kind for kind in expected} | {Refusal.KIND: Refusal}
    records = {
        kind: verify(raw, kinds[kind], run.digest, run.signer)
        for raw in parcel.records
        if (kind := kind_of(raw)) in kinds
    }
    reply = Reply(records, parcel.files)
    refusal = reply.get(Refusal)
    if refusal and (refusal.body.call != call or refusal.body.reason == "damaged"):
        raise Refused("damaged", "the owner did not get the call as it was sent")
    return reply
