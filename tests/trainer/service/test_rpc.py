"""Members call the owner over HTTPS."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from node.net.rpc import PeerRoute, RpcClient
from node.proof.group_files import GroupFiles
from node.proof.rollouts import write_groups
from node.protocol.envelope import RunKey, verify
from node.protocol.fields import digest_of, encode
from node.protocol.pool import (
    JobRequest,
    Lease,
    LeaseRequest,
    Message,
    Receipt,
    Refusal,
    Submission,
    open_message,
)
from node.protocol.run import Policy
from node.roles.membership import Membership, NodeInfo
from node.roles.worker import Worker
from node.runtime.concurrency import background
from node.runtime.status import Status
from tests.support.tiny import tiny_config
from tests.support.waiting import eventually, refused
from tests.support.weights import read_files
from trainer.config import PoolConfig
from trainer.pool.pipeline import Pipeline
from trainer.service.owner import OwnerService


@pytest.fixture
async def owner(loopback, tiny):
    loopback.define(tiny.recipe)
    owner, key = await loopback.owner(), RunKey(loopback.key, loopback.run.digest)
    config = replace(tiny_config(), pool=PoolConfig(public=True))
    owner.pipeline = pipeline = Pipeline(config, loopback.run, b"", [], time.monotonic)
    owner.service = OwnerService(
        key, owner.swarm.heads, pipeline, GroupFiles(tiny.recipe), lambda: None, print
    )
    manifest = await owner.publish(read_files(tiny.folder), 0)
    pipeline.steps.publish(Policy(0, manifest.digest))
    return owner.serve(answer=owner.service.answer)


async def admitted(node, owner):
    swarm, status = node.swarm, Status("key", "worker", roles=("inference",))
    route = PeerRoute(owner.key.public, swarm.peers, swarm.client, status)
    node.caller = RpcClient(swarm.run, node.key, itertools.count().__next__, route)
    node.member = Membership(node.caller, swarm.heads, status, NodeInfo())
    await node.member.beat()
    owner.pipeline.slots.allow(node.key.public, 0, 2)
    return node


async def submit(member, parquet):
    submission = member.caller.sign(
        Submission(
            0, member.swarm.heads.current.newest.manifest, 0, 2, digest_of(parquet), ("number",)
        )
    )
    return (await member.caller.call(submission, Receipt, file=parquet)).need(Receipt).body.outcome


async def test_a_malformed_submission_is_refused_by_name_and_the_owner_carries_on(
    loopback, owner, tiny
):
    member = await admitted((await loopback.node()).meets(owner), owner)
    with refused("parquet"):
        await submit(member, b"not Parquet")
    with refused("whole-groups"):
        await submit(member, write_groups(tiny.groups(range(1))))
    assert await submit(member, write_groups(tiny.groups())) == "pending"


async def test_a_request_for_slots_is_answered_alike_through_two_routes_and_never_again(
    loopback, owner
):
    member = await admitted((await loopback.node()).meets(owner), owner)
    first, second = (member.caller.sign(LeaseRequest(number, {}, 8)) for number in (10, 11))

    async def keep_handing_out():
        while True:
            await owner.service.changes.next(0.05)
            owner.service.hand_out()

    async with background(keep_handing_out()):
        replies = await asyncio.gather(*(member.caller.call(first, Lease) for _ in range(2)))
        (lease,) = {each.need(Lease).body for each in replies}
        assert (lease.open_step.step, lease.slots, lease.is_practice) == (
            0,
            range(8),
            True,
        )
        await member.caller.call(second, Lease)
    with refused("replayed"):
        await member.caller.call(first, Lease)


async def test_a_forged_call_gets_a_signed_refusal(loopback, owner):
    raw = loopback.sign(JobRequest(1)).raw
    for message, reason in [
        (encode(Message((raw[:-1] + bytes([raw[-1] ^ 1]),))), "forged"),
        (encode(Message((raw + bytes(99_999),))), "oversized"),
        (encode(Message((owner.record.raw,))), "wrong-kind"),
        (encode(Message()), "malformed"),
        (b"\xc1", "malformed"),
    ]:
        (reply,) = open_message(await owner.service.answer(message)).records
        assert (
            verify(reply, Refusal, owner.swarm.run.digest, owner.key.public).body.reason == reason
        )


async def test_a_worker_keeps_its_groups_while_the_owner_is_busy(
    loopback, owner, tiny, monkeypatch, caplog
):
    monkeypatch.setattr("trainer.pool.jobs._MAX_WAITING_SIZE", 0)
    monkeypatch.setattr("node.roles.worker._BUSY_SECONDS", 0.05)
    node, made = await admitted((await loopback.node()).meets(owner), owner), []
    owner.publisher.announce(open_steps=owner.pipeline.steps.open_steps())

    async def assign(_, step, slots, manifest):
        made.extend(slots)
        return tiny.assignments(slots)

    parts = (node.caller, node.member, Status("key", "worker"), node.meets(owner).swarm.heads)
    work = (
        SimpleNamespace(of=assign),
        GroupFiles(tiny.recipe),
        tiny.compute.generator,
    )
    async with background(Worker(*parts, node.checkpoints, *work).run()):
        await eventually(lambda: owner.service.hand_out() or caplog.text.count("busy: ") >= 3)
        monkeypatch.setattr("trainer.pool.jobs._MAX_WAITING_SIZE", 1 << 30)
        await eventually(lambda: owner.pipeline.jobs.groups == 8)
    assert made == [*range(8)]
