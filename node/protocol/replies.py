"""The owner's reply to an RPC, as a member checks it."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.errors import Refused
from node.protocol.envelope import R, Record, Signed, kind_of, verify
from node.protocol.fields import digest_of
from node.protocol.gradients import GradientJob, WeightsRequest
from node.protocol.pool import (
    Acknowledgement,
    Invite,
    Job,
    Lease,
    MemberStatus,
    Receipt,
    Refusal,
    open_message,
)
from node.protocol.run import Run, RunId
from node.protocol.tickets import Join


@dataclass(frozen=True)
class RpcReply:
    """The owner's verified records, by kind."""

    records: dict[str, Signed[Record]]
    files: tuple[bytes, ...]

    def get(self, kind: type[R]) -> Signed[R] | None:
        return self.records.get(kind.KIND)  # type: ignore[return-value]

    def need(self, kind: type[R]) -> Signed[R]:
        record = self.get(kind)
        if record is None:
            raise Refused("malformed", f"the owner's reply lacks a {kind.KIND} record")
        return record


def read_reply(
    run: Signed[Run] | RunId, request: Signed[R], expected: Sequence[type[Record]], answer: bytes
) -> RpcReply:
    """Raises `Refused` for what a relay has done."""
    message = open_message(answer)
    wanted: list[type[Record]] = [*expected, Refusal, Acknowledgement]
    kinds = {each.KIND: each for each in wanted}
    records = {}
    for raw in message.records:
        kind = kind_of(raw)
        if kind in kinds:
            records[kind] = verify(raw, kinds[kind], run.digest, run.signer)
    reply = RpcReply(records, message.files)
    named = {_request_named_by(record.body) for record in records.values()} - {None}
    refusal = reply.get(Refusal)
    if refusal and refusal.body.reason == "damaged":
        raise Refused("damaged", "the owner did not get the RPC as it was sent")
    if named - {request.digest}:
        raise Refused("replayed", "the reply is to another RPC")
    if not named:
        raise Refused("unsigned", "nothing in the reply shows that the owner has had the RPC")
    is_welcome = isinstance(request.body, Join) and not refusal
    if is_welcome and [*map(digest_of, message.files)] != [run.digest]:
        raise Refused("damaged", "the reply lacks the run's own record")
    invites = Invite in expected and (is_welcome or reply.get(MemberStatus))
    if invites and reply.need(Invite).body.key != request.signer:
        raise Refused("replayed", "the invite is for another key")
    files = _files_named(request.body, reply)
    if files is not None and files != [*map(digest_of, message.files)]:
        raise Refused("damaged", "the reply's files are not those that were named")
    return reply


def _request_named_by(body: Record) -> str | None:
    match body:
        case Acknowledgement() | Refusal():
            return body.call
        case Lease() | Job() | GradientJob():
            return body.request
        case Receipt():
            return body.submission
        case MemberStatus():
            return body.heartbeat
    return None


def _files_named(request: Record, reply: RpcReply) -> list[str] | None:
    """The digests of the files that must come with this reply, if any must."""
    if job := reply.get(Job):
        return [entry.parquet for entry in job.body.entries]
    if gradient_job := reply.get(GradientJob):
        return [gradient_job.body.samples]
    if isinstance(request, WeightsRequest) and not reply.get(Refusal):
        return [request.piece]
    return None
