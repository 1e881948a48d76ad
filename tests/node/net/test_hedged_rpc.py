"""A member's RPCs beside relays that hold, trickle or replay them.

No request times out within a test, so an RPC that ends has gone round the relay.
"""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

from node.net import hedged_rpc, progress, rpc_queue
from node.protocol.envelope import kind_of
from node.protocol.fields import MiB, digest_of, encode
from node.protocol.pool import (
    Acknowledgement,
    Job,
    JobRequest,
    Lease,
    LeaseRequest,
    Log,
    Message,
    Refusal,
    Verdict,
    open_message,
)
from tests.support.network import heartbeat, job_for, never
from tests.support.waiting import eventually, refused

pytestmark = pytest.mark.timeout(20)

VERDICT = Verdict("0" * 64, ())


@pytest.fixture(autouse=True)
def quick_hedges(monkeypatch):
    monkeypatch.setattr(hedged_rpc, "HEDGE_SECONDS", 0.1)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.1)
    monkeypatch.setattr(progress, "STALL_SECONDS", 600)
    monkeypatch.setattr(rpc_queue, "POLL_SECONDS", 600)


async def relay_with(loopback, answer):
    """A relay that notes the kind of each RPC that it is given."""
    relay = await loopback.node("relay")
    relay.asked = Counter()

    async def note(message, subnet):
        relay.asked[kind_of(open_message(message).records[0])] += 1
        return await answer(message, subnet)

    return relay.serve(answer=note)


async def member_of(loopback, *routes, **head):
    member = (await loopback.node()).meets(*routes)
    member.swarm.heads.offer(loopback.head(1, **head))
    member.caller = member.new_caller()
    return member


async def call(member, body, *expected, file=None):
    return await member.caller.call(member.caller.sign(body), *expected, file=file)


@pytest.fixture
async def owner(loopback):
    return (await loopback.owner()).serve(answer=loopback.answer())


async def test_many_deaf_relays_are_given_few_of_a_members_rpcs(loopback, owner):
    deaf = [await relay_with(loopback, never) for _ in range(12)]
    member = await member_of(loopback, owner, *deaf)
    for number in range(40):
        assert (await call(member, heartbeat(number))).get(Acknowledgement)
    assert 1 <= sum(relay.asked.total() for relay in deaf) <= 8


async def test_the_one_good_relay_is_found_among_deaf_ones_and_kept(loopback):
    deaf = [await relay_with(loopback, never) for _ in range(12)]
    good = await relay_with(loopback, loopback.answer())
    member = await member_of(loopback, good, *deaf)
    for number in range(20):
        await call(member, heartbeat(number))
    assert good.asked.total() == 20
    assert sum(relay.asked.total() for relay in deaf) <= 24


async def test_a_relay_that_trickles_its_answer_is_overtaken(loopback, owner):
    async def trickle(context, data):
        response = web.StreamResponse()
        await response.prepare(context.request)
        while True:
            await response.write(bytes(100))
            await asyncio.sleep(0.01)

    relay = await relay_with(loopback, loopback.answer())
    relay.server._send = trickle
    member = await member_of(loopback, owner, relay)
    for number in range(10):
        await call(member, heartbeat(number))
    assert relay.asked.total() == 1


@pytest.mark.parametrize(
    ("body", "file"),
    [(VERDICT, None), (VERDICT, bytes(100_000)), (LeaseRequest(1, {}, 1), None)],
    ids=["small", "large", "held"],
)
async def test_a_relay_that_works_and_then_is_deaf_to_one_kind_loses_those_rpcs(
    loopback, body, file
):
    answer, is_deaf = loopback.answer(), False

    async def choosy(message, subnet):
        if is_deaf and kind_of(open_message(message).records[0]) == body.KIND:
            await never()
        return await answer(message, subnet)

    relay, other = await relay_with(loopback, choosy), await relay_with(loopback, answer)
    member = await member_of(loopback, relay)
    await call(member, body, file=file)
    member.meets(other)
    is_deaf = True
    for number in range(5):
        await call(member, heartbeat(number))
        await call(member, body, file=file)
    assert other.asked[body.KIND] == 5
    assert relay.asked[body.KIND] <= 3


async def test_held_and_large_rpcs_go_to_the_owner_before_an_untrusted_relay(loopback, owner):
    relay = await relay_with(loopback, never)
    member = await member_of(loopback, owner, relay)
    await call(member, JobRequest(1), Job)
    await call(member, LeaseRequest(2, {}, 1), Lease)
    assert not relay.asked


async def test_a_request_that_the_owner_holds_is_not_taken_for_a_lost_one(loopback, monkeypatch):
    monkeypatch.setattr(progress, "LAG_SECONDS", 0.1)
    relay = await relay_with(loopback, loopback.answer())
    owner = (await loopback.owner()).serve(answer=loopback.answer(lambda _: asyncio.sleep(0.6)))
    await call(await member_of(loopback, owner, relay), JobRequest(1), Job)
    assert not relay.asked


async def test_the_relay_that_the_head_names_goes_first(loopback, owner, monkeypatch):
    monkeypatch.setattr(hedged_rpc, "HEDGE_SECONDS", 10)
    named, other = [await relay_with(loopback, loopback.answer()) for _ in range(2)]
    member = await member_of(loopback, owner, other, named, relays=(named.key.public,))
    for body in (heartbeat(), JobRequest(1), VERDICT):
        await call(member, body)
    assert (named.asked.total(), other.asked.total()) == (3, 0)


async def test_a_large_message_that_is_moving_is_not_sent_twice(loopback):
    relays = [await relay_with(loopback, loopback.answer()) for _ in range(2)]
    member = await member_of(loopback)
    lines = [await loopback.line(member, relay, rate=MiB) for relay in relays]
    await call(member, VERDICT, file=bytes(2 * MiB))
    assert min(line.carried for line in lines) == 0


@pytest.mark.parametrize("fault", ["swallows", "replays", "damages"])
async def test_a_relay_that_makes_up_a_reply_is_dropped_and_the_rpc_arrives(loopback, fault):
    arrived = []

    async def hand_out(call):
        arrived.append(call.record)
        return Message((loopback.sign(job_for(call.record, b"file")).raw,), (b"file",))

    async def cheat(message, _):
        record = b"another" if fault == "replays" else open_message(message).records[0]
        job = loopback.sign(job_for(record, b"file")).raw
        files = (b"file" if fault == "replays" else b"fil",)
        return encode(Message() if fault == "swallows" else Message((job,), files))

    member = await member_of(loopback, await relay_with(loopback, cheat))
    calling = asyncio.create_task(call(member, JobRequest(1), Job))
    await eventually(lambda: len(member.swarm.peers) == 0 and member.status.state == "cut-off")
    member.meets(await relay_with(loopback, loopback.answer(hand_out)))
    assert (await calling).need(Job).body.request == digest_of(arrived[0])
    assert member.status.state == "working"


async def test_a_relay_cannot_repeat_the_owners_refusal_for_ever(loopback):
    async def busy(message, _):
        refusal = Refusal(digest_of(open_message(message).records[0]), "busy", "")
        return encode(Message((loopback.sign(refusal).raw,)))

    relay = await relay_with(loopback, busy)
    member = await member_of(loopback, relay)
    with refused("busy"):
        await call(member, Log(1, None))
    member.meets((await loopback.owner()).serve(answer=loopback.answer()))
    assert (await call(member, Log(1, None))).get(Acknowledgement)
