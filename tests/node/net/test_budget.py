import asyncio
from contextlib import ExitStack

import pytest

from node.errors import Busy
from node.net import budget, progress
from node.net.budget import BufferBudget
from node.net.rpc_queue import RpcQueue
from node.protocol.fields import KiB, MiB
from node.protocol.pool import Acknowledgement
from node.runtime.concurrency import background
from tests.support.network import heartbeat, never
from tests.support.waiting import eventually


def fill(stack, room, size, holders):
    """How many RPCs of this size get in."""
    return sum(stack.enter_context(room.hold(*each)).try_resize(size) for each in holders)


@pytest.mark.parametrize("size", [0, 64 * KiB, 36 * MiB])
def test_one_key_or_one_address_leaves_room_for_another(size):
    with ExitStack() as stack:
        room = BufferBudget()
        by_key = fill(stack, room, size, [("key", f"address {n}") for n in range(9000)])
        by_address = fill(stack, room, size, [(f"key {n}", "address") for n in range(9000)])
        assert min(by_key, by_address) >= 2
        assert fill(stack, room, size, [("new key", "new address")]) == 1
    assert room.used == 0


def test_large_rpcs_leave_room_for_small_ones_and_for_the_owners_reply():
    with ExitStack() as stack:
        room, crowd = BufferBudget(), [(f"key {n}", f"address {n}") for n in range(300)]
        assert fill(stack, room, MiB, crowd) == budget.LARGE_ROOM // MiB
        assert fill(stack, room, 8 * KiB, crowd) == 300
        assert fill(stack, room, 36 * MiB, [(), ()]) == 1


@pytest.fixture
def small_rooms(monkeypatch):
    monkeypatch.setattr(budget, "LARGE_ROOM", 8 * MiB)


async def test_stalled_uploads_keep_out_no_heartbeat_and_give_way_to_one_that_moves(
    small_rooms, loopback, monkeypatch
):
    monkeypatch.setattr(progress, "STALL_SECONDS", 600)
    monkeypatch.setattr(progress, "LAG_SECONDS", 0.3)
    owner = (await loopback.owner()).serve(answer=loopback.answer())
    room = owner.swarm.budget

    async def stall():
        """Until the server holds all that was sent, or has turned it away."""
        goal, answer = room.used + MiB - 1, await loopback.stalled_upload(owner, MiB - 1, MiB)
        refusal = asyncio.create_task(answer.readline())
        await eventually(lambda: room.used == goal or refusal.done())
        refusal.cancel()

    with monkeypatch.context() as frozen:
        frozen.setattr(budget, "loop_time", lambda: 0.0)  # None lags while the room is filled.
        for _ in range(8):  # Together they are as large as the room.
            await stall()
    caller = (await loopback.node()).meets(owner).new_caller()
    for file in (None, bytes(4 * MiB)):
        assert (await caller.call(caller.sign(heartbeat()), file=file)).get(Acknowledgement)


async def test_a_stalled_upload_is_dropped(loopback, monkeypatch):
    monkeypatch.setattr(progress, "STALL_SECONDS", 0.5)
    owner = (await loopback.owner()).serve(answer=loopback.answer())
    answer = await loopback.stalled_upload(owner, 100 * KiB, MiB)
    assert await answer.read() == b""
    assert owner.swarm.budget.used == 0


@pytest.mark.parametrize("role", ["owner", "relay"])
async def test_rpcs_that_are_being_held_count_against_the_budget(small_rooms, loopback, role):
    server, queue = await loopback.node(), RpcQueue()
    if role == "owner":
        server.serve(answer=never)
    else:
        server.serve(rpc_queue=queue)
    node = (await loopback.node()).meets(server)

    def post():
        return node.swarm.client.ask(node.peer(server), "calls", MiB, bytes(3 * MiB), 60)

    async with background(queue.collect(), post()):
        await eventually(lambda: server.swarm.budget.used == 3 * MiB)
        with pytest.raises(Busy, match="holds too much"):
            await post()
    await eventually(lambda: server.swarm.budget.used == 0)


async def test_a_reply_that_is_not_read_counts_until_it_is_dropped(loopback, monkeypatch):
    async def answer(*_):
        return bytes(20 * MiB)

    monkeypatch.setattr(progress, "STALL_SECONDS", 1.0)
    owner = (await loopback.owner()).serve(answer=answer)
    await loopback.stalled_upload(owner, 1, 1)
    await eventually(lambda: owner.swarm.budget.used == 20 * MiB)
    await eventually(lambda: owner.swarm.budget.used == 0)
