"""The owner's parts as they are joined: what its head and its replies tell, and whom they wake."""

import asyncio
from unittest.mock import patch

import pytest

from node.errors import Unavailable
from node.net.peers import Peer
from node.proof.group_files import GroupFiles
from node.protocol.envelope import RunKey, verify
from node.protocol.fields import encode
from node.protocol.pool import JobRequest, LeaseRequest, Message, Refusal, open_message
from node.protocol.run import MAX_BANNED
from node.roles.membership import Membership, NodeInfo
from node.runtime.status import Status
from tests.support.bench import NONE, Bench
from tests.support.network import RECIPE
from tests.support.waiting import eventually
from tests.support.weights import checkpoint
from trainer.config import PoolConfig
from trainer.pool.membership.ledger import Ledger
from trainer.publishing.heads import HeadPublisher
from trainer.service.owner import OwnerService


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
async def owner(loopback, bench):
    """Of a run for members only."""
    loopback.define(RECIPE, members_only=True)
    owner, key = await loopback.owner(), RunKey(loopback.key, loopback.run.digest)
    await owner.publish(checkpoint(0, 1000), 0)
    owner.service = service = OwnerService(
        key, owner.swarm.heads, bench.pipeline, GroupFiles(RECIPE), lambda: None, print
    )
    ledger = Ledger(key, bench.pool, [], print, lambda: bench.now)
    owner.keeper = HeadPublisher(
        owner.publisher, service, bench.steps, bench.pool, bench.commands, bench.practices, ledger
    )
    return owner.serve(answer=service.answer)


async def test_a_change_wakes_only_the_held_calls_that_get_work(loopback, bench, owner):
    def held(role, request):
        record = bench.join(role).sign(request, loopback.run.digest)
        return asyncio.create_task(owner.service.answer(encode(Message((record.raw,)))))

    calls = [held("inference", LeaseRequest(1, {}, 1)) for _ in range(200)]
    calls += [held("validator", JobRequest(1)) for _ in range(200)]
    await eventually(lambda: owner.service.changes.count == len(calls))
    loop = asyncio.get_running_loop()
    with patch.object(loop, "call_soon", wraps=loop.call_soon) as woken:
        owner.service.changes.notify()
        owner.service.hand_out()
        await eventually(lambda: sum(each.done() for each in calls) == 6)  # Three steps' probes.
    for each in calls:
        each.cancel()
    assert woken.call_count < 100


async def test_a_validator_that_is_forgotten_as_it_gets_a_job_is_refused(loopback, bench, owner):
    validator, worker = bench.join("validator", subnet="203.0.113.0/24"), bench.join()
    bench.submit(worker, 0, 0, NONE)
    request = validator.sign(JobRequest(1), loopback.run.digest)
    call = asyncio.create_task(owner.service.answer(encode(Message((request.raw,)))))
    await eventually(lambda: owner.service.changes.count)
    owner.service.hand_out()
    bench.now += 46
    for _ in range(PoolConfig().max_per_subnet):
        bench.join(subnet="203.0.113.0/24")
    (reply,) = open_message(await call).records
    assert verify(reply, Refusal, loopback.run.digest).body.reason == "not-invited"


async def test_a_peer_with_no_ledger_serves_members_but_not_the_first_of_65_banned_keys(
    loopback, bench, owner
):
    peer, cheat, honest = [(await loopback.node()).meets(owner) for _ in range(3)]
    for node in (cheat, honest):
        parts = (node.new_caller(), node.swarm.heads, Status("key", "node"), NodeInfo())
        node.member = Membership(*parts, node.client.show_invite)
        await node.member.beat()

    async def probe(node):
        await node.member.beat()
        path = f"runs/{loopback.run.digest}/probe"
        return await node.client.request(Peer(peer.record), path, 1 << 20)

    assert await probe(cheat)
    for key in (cheat.key, *(bench.join() for _ in range(MAX_BANNED))):
        bench.slashing.ban(key.public, "banned")
    owner.keeper.sign()
    assert cheat.key.public not in peer.meets(owner).swarm.bans
    with pytest.raises(Unavailable, match="the invite has expired"):
        await probe(cheat)
    assert await probe(honest)
