import asyncio
from types import SimpleNamespace

import pytest

from node.errors import Unavailable
from node.net import progress, uploads
from node.net.progress import Pace
from node.net.uploads import Uploads
from node.protocol.fields import KiB, MiB
from node.protocol.pool import MAX_MESSAGE_SIZE
from node.runtime.concurrency import background
from tests.support.waiting import eventually


@pytest.mark.parametrize(("rate", "lasts"), [(1e6 / 8 / 32, True), (100, False)])
def test_a_32nd_of_a_megabit_moves_a_whole_message_and_a_trickle_does_not(monkeypatch, rate, lasts):
    now = 0.0
    monkeypatch.setattr(progress, "loop_time", lambda: now)
    pace, left = Pace(progress.STALL_RATE, progress.STALL_SECONDS), MAX_MESSAGE_SIZE
    while left > 0 and (now := now + 5) < pace.until:
        pace.moved(5 * rate)
        left -= 5 * rate
    assert (left <= 0) == lasts


@pytest.mark.parametrize("is_counted", [True, False], ids=["linux", "elsewhere"])
async def test_an_upload_whose_connection_vanishes_ends_at_both_ends(
    loopback, monkeypatch, is_counted
):
    monkeypatch.setattr(progress, "STALL_SECONDS", 0.7)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.1)
    if not is_counted:
        monkeypatch.setattr(progress, "sent_counts", lambda _: None)
        monkeypatch.setattr(progress, "_BUFFERED_SECONDS", 0.1)
    owner, node = (await loopback.owner()).serve(answer=loopback.answer()), await loopback.node()
    line = await loopback.line(node, owner, rate=50 * MiB)
    line.vanishes_at = MiB
    async with asyncio.timeout(30):
        with pytest.raises(Unavailable, match="it stalled"):
            await node.swarm.client.ask(node.peer(owner), "calls", MiB, bytes(30 * MiB), wait=600)
    await eventually(lambda: owner.swarm.budget.used == 0)


async def test_an_upload_that_is_given_up_leaves_the_line_at_once(loopback):
    owner, node = (await loopback.owner()).serve(answer=loopback.answer()), await loopback.node()
    line = await loopback.line(node, owner, rate=MiB)
    async with background(node.swarm.client.ask(node.peer(owner), "calls", 0, bytes(30 * MiB))):
        await eventually(lambda: owner.swarm.budget.used > 64 * KiB)
    before = line.carried
    await eventually(lambda: owner.swarm.budget.used == 0)
    assert line.carried - before < MiB  # Only what the proxy had already taken.


async def test_under_a_cap_small_rpcs_go_ahead_and_the_rest_make_up_for_them(monkeypatch):
    waits = []

    async def note(seconds):
        waits.append(seconds)

    monkeypatch.setattr(uploads, "loop_time", lambda: 0.0)
    monkeypatch.setattr(uploads, "asyncio", SimpleNamespace(sleep=note))
    capped = Uploads(rate=4 * KiB)
    for ahead in [False] * 8 + [True, True, False]:
        async for _ in capped.paced(bytes(4 * KiB), ahead):
            pass
    assert waits[7:] == [7, 0, 2, 10]
