"""The owner collects members' RPCs from its relays."""

import asyncio
from types import SimpleNamespace

import pytest

from node.errors import Refused, Unavailable
from node.net import hedged_rpc, progress, rpc_queue
from node.net.rpc_queue import RpcQueue
from node.protocol.envelope import kind_of
from node.protocol.fields import MiB, encode
from node.protocol.pool import (
    MAX_MESSAGE_SIZE,
    Acknowledgement,
    Job,
    JobRequest,
    LeaseRequest,
    Log,
    Message,
    open_message,
)
from node.runtime.concurrency import background
from tests.support.network import heartbeat, job_for, never
from tests.support.waiting import eventually
from tests.support.weights import checkpoint
from trainer.service import relays as owners_relays
from trainer.service.relays import build_relays

pytestmark = pytest.mark.timeout(25)


def relays_of(owner, answer):
    return build_relays(owner.swarm, SimpleNamespace(banned=(), members={}), answer)


async def new_relay(loopback):
    relay = await loopback.node("relay")
    relay.queue = RpcQueue()
    return relay.serve(rpc_queue=relay.queue)


async def caller_via(loopback, *relays):
    await eventually(lambda: all(relay.queue.attached for relay in relays))
    return (await loopback.node()).meets(*relays).new_caller()


async def test_a_member_that_knows_only_a_relay_gets_the_owners_word(loopback):
    relay = await new_relay(loopback)
    owner = (await loopback.owner()).meets(relay)
    async with background(relays_of(owner, loopback.answer()).attend()):
        caller = await caller_via(loopback, relay)
        log = caller.sign(Log(1, None))
        reply = await caller.call(log)
    assert reply.need(Acknowledgement).body.call == log.digest


async def test_a_relay_that_damages_a_file_is_dropped_and_the_member_is_not_blamed(
    loopback, monkeypatch
):
    async def check(call):
        if call.files != (b"file",):
            raise Refused("damaged", "the file is not the one that was signed")

    async def damage(data, _):
        return await answer(encode(Message(open_message(data).records, (b"fil",))))

    monkeypatch.setattr(hedged_rpc, "HEDGE_SECONDS", 10)
    answer = loopback.answer(check)
    relay = (await loopback.node("relay")).serve(answer=damage)
    member = (await loopback.node()).meets(relay, (await loopback.owner()).serve(answer=answer))
    caller = member.new_caller()
    assert (await caller.call(caller.sign(heartbeat()), file=b"file")).get(Acknowledgement)
    assert relay.key.public not in member.swarm.peers


async def test_only_the_owner_may_collect_a_relays_rpcs(loopback):
    relay = await new_relay(loopback)
    stranger = (await loopback.node()).meets(relay)
    peer = stranger.peer(relay)
    for path in ("calls", "calls?number=0"):
        with pytest.raises(Unavailable, match="wrong-signer"):
            await stranger.swarm.client.ask(peer, path, 1000)


async def test_an_rpc_that_a_dead_owner_took_fails_once_the_owner_is_back():
    queue = RpcQueue()
    async with asyncio.TaskGroup() as group:
        collecting = group.create_task(queue.collect())
        await eventually(lambda: queue.attached)
        call = asyncio.create_task(queue.call(b"call"))
        assert await collecting == [(0, b"call", "")]
    async with background(queue.collect(anew=True)):
        with pytest.raises(Unavailable, match="attached anew"):
            await call


async def test_a_large_rpc_that_the_owner_never_fetches_runs_out_beside_later_ones(monkeypatch):
    monkeypatch.setattr(rpc_queue, "RPC_SECONDS", 0.2)
    queue = RpcQueue()
    collecting = asyncio.create_task(queue.collect())
    await eventually(lambda: queue.attached)
    call = asyncio.create_task(queue.call(bytes(MiB)))
    assert await collecting == [(0, MiB, "")]
    await eventually(lambda: queue.moved([1]) or call.done())
    with pytest.raises(Unavailable, match="did not reply"):
        await call


async def test_an_owner_that_is_still_taking_in_an_rpc_is_not_taken_for_absent(monkeypatch):
    now, queue = 0, RpcQueue()
    monkeypatch.setattr(rpc_queue, "loop_time", lambda: now)
    monkeypatch.setattr(rpc_queue, "POLL_SECONDS", 0)
    await queue.collect()
    while (now := now + 10) < 300:  # A whole message at 1 Mbit/s.
        assert queue.attached
        queue.moved([0])
    now += 60
    assert not queue.attached


async def test_a_relay_gets_checkpoints_from_an_owner_that_it_cannot_dial(loopback):
    owner, relay, worker = await loopback.owner(), await new_relay(loopback), await loopback.node()
    files = checkpoint(0, 100_000)
    manifest = await owner.publish(files, 0)
    relays = relays_of(owner, loopback.answer())
    relays.hide()
    owner.meets(relay, worker).serving.close()
    assert worker.key.public not in owner.swarm.peers
    async with background(
        relays.attend(), relay.swarm.exchange.follow_head(relay.swarm.peers.owner)
    ):
        await relay.swarm.heads.first()
        assert await relay.get(manifest) == files
        assert await worker.meets(relay).get(manifest) == files
        await worker.swarm.exchange.swap_with(worker.peer(relay), None)
        assert worker.swarm.peers.owner() == []
        caller = relay.new_caller()
        assert (await caller.call(caller.sign(heartbeat()))).get(Acknowledgement)


@pytest.mark.parametrize("direction", ["to the owner", "from the owner"])
async def test_a_whole_message_crosses_the_owners_slow_line_once_and_heartbeats_pass_it(
    loopback, monkeypatch, direction
):
    """The line needs at least twice as long as any limit or hedge allows."""
    for module, names in [
        (progress, ["STALL_SECONDS", "LAG_SECONDS"]),
        (rpc_queue, ["RPC_SECONDS", "_ABSENT_SECONDS"]),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, 2.0)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.1)
    monkeypatch.setattr(hedged_rpc, "_READING_RATE", 30 * MiB)
    file, files = bytes(MAX_MESSAGE_SIZE - 2000), []

    async def handle(call):
        files.extend(call.files)
        if kind_of(call.record) == JobRequest.KIND:
            return Message((loopback.sign(job_for(call.record, file)).raw,), (file,))
        return None

    owner, both = await loopback.owner(), [await new_relay(loopback) for _ in range(2)]
    lines = [await loopback.line(owner, relay, rate=9 * MiB) for relay in both]
    async with background(relays_of(owner, loopback.answer(handle)).attend()):
        caller, others = await caller_via(loopback, *both), []
        for relay in both:
            others.append(await caller_via(loopback, relay))
        if direction == "to the owner":
            large = asyncio.create_task(caller.call(caller.sign(Log(1, None)), file=file))
        else:
            large = asyncio.create_task(caller.call(caller.sign(JobRequest(1)), Job))
        await eventually(lambda: max(line.carried for line in lines) > MiB)
        for other in others:
            await other.call(other.sign(heartbeat()))
        assert max(line.carried for line in lines) < len(file)
        await large
    assert [*files, *large.result().files] == [file]
    assert sum(line.carried for line in lines) < 1.05 * len(file)


async def test_hundreds_of_held_rpcs_do_not_stop_the_collection(loopback):
    held = []

    async def hold_requests(call):
        if kind_of(call.record) == LeaseRequest.KIND:
            await never(held.append(call))

    relay = await new_relay(loopback)
    owner = (await loopback.owner()).meets(relay)
    request = encode(Message((loopback.sign(LeaseRequest(1, {}, 1)).raw,)))
    async with background(relays_of(owner, loopback.answer(hold_requests)).attend()):
        caller = await caller_via(loopback, relay)
        async with background(*(relay.queue.call(request) for _ in range(600))):
            await eventually(lambda: len(held) == 600)
            assert (await caller.call(caller.sign(heartbeat()))).get(Acknowledgement)
            assert owner.swarm.budget.used >= 600 * len(request)


async def test_relays_that_bring_no_rpcs_make_way_for_another(loopback, monkeypatch):
    monkeypatch.setattr(owners_relays, "_MAX_RELAYS", 1)
    monkeypatch.setattr(owners_relays, "_IDLE_SECONDS", 0.2)
    monkeypatch.setattr(rpc_queue, "POLL_SECONDS", 0.1)
    idle, other = await new_relay(loopback), await new_relay(loopback)
    owner = (await loopback.owner()).meets(idle)
    async with background(relays_of(owner, loopback.answer()).attend()):
        await eventually(lambda: idle.queue.attached)
        owner.meets(other)
        await eventually(lambda: other.queue.attached)
