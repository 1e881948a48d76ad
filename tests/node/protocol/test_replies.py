import pytest

from node.protocol.envelope import Key, RunKey
from node.protocol.fields import encode
from node.protocol.pool import (
    Acknowledgement,
    Invite,
    Job,
    Lease,
    MemberStatus,
    Message,
    Receipt,
    Refusal,
    Totals,
)
from node.protocol.replies import read_reply
from node.protocol.run import Run
from tests.support.network import heartbeat, job_for
from tests.support.waiting import refused

OWNER = Key()
RUN = OWNER.sign(Run("test", "0" * 64, None, False))
RPC, EARLIER = (RunKey(Key(bytes(32)), RUN.digest).sign(heartbeat(n)) for n in (2, 1))


def read(bodies, expected):
    records = tuple(OWNER.sign(body, RUN.digest).raw for body in bodies)
    return read_reply(RUN, RPC, expected, encode(Message(records, (b"file",))))


def member_status(rpc):
    return MemberStatus(rpc.digest, Totals(), (), None)


@pytest.mark.parametrize(
    "reply_to",
    [
        member_status,
        lambda rpc: Acknowledgement(rpc.digest),
        lambda rpc: Lease(rpc.digest, None),
        lambda rpc: Receipt(rpc.digest, 0, "pending"),
        lambda rpc: Refusal(rpc.digest, "busy", ""),
        lambda rpc: job_for(rpc.raw, b"file"),
    ],
)
def test_a_reply_counts_only_for_the_rpc_that_it_names(reply_to):
    body = reply_to(RPC)
    kind = type(body)
    assert read([body], [kind]).need(kind).body == body
    with refused("replayed"):
        read([reply_to(EARLIER)], [kind])


@pytest.mark.parametrize("expected", [[], [Job], [Receipt]])
def test_an_empty_reply_never_counts(expected):
    with refused("unsigned"):
        read([], expected)


def test_a_member_status_must_come_with_the_callers_own_invite():
    with refused("malformed"):
        read([member_status(RPC)], [Invite, MemberStatus])
    with refused("replayed"):
        read(
            [Invite(OWNER.public, "0" * 64, (), False), member_status(RPC)], [Invite, MemberStatus]
        )
