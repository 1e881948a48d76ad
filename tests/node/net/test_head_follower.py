"""No poll times out within a test, so a head that arrives has gone round the deaf relays."""

from contextlib import asynccontextmanager
from functools import partial

import pytest

from node.net import head_follower, progress
from node.runtime.concurrency import background
from tests.support.network import never
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def quick_hedges(monkeypatch):
    for name in ("HEDGE_SECONDS", "GRACE_SECONDS", "_PAUSE_SECONDS"):
        monkeypatch.setattr(head_follower, name, 0.1)
    monkeypatch.setattr(progress, "STALL_SECONDS", 600)


async def spread(loopback, sources, node, sequences):
    for sequence in sequences:
        for source in sources:
            source.swarm.heads.offer(loopback.head(sequence))
        assert await node.swarm.heads.after(sequence - 1, 30)


@pytest.mark.parametrize("role", ["owner", "relay"])
async def test_deaf_relays_do_not_hold_the_head_back(loopback, role):
    source = await (loopback.owner() if role == "owner" else loopback.node("relay"))
    deaf = [await loopback.node("relay") for _ in range(8)]
    node = (await loopback.node()).meets(source, *deaf)
    swarm = node.swarm
    async with background(swarm.exchange.follow_head(swarm.peers.towards_owner)):
        await spread(loopback, [source], node, range(1, 11))


async def test_a_relay_that_stops_passing_heads_on_is_left(loopback):
    relay, owner = await loopback.node("relay"), await loopback.owner()
    node = (await loopback.node()).meets(relay)
    swarm = node.swarm
    async with background(swarm.exchange.follow_head(swarm.peers.towards_owner)):
        await spread(loopback, [relay], node, range(1, 4))
        node.meets(owner)
        await spread(loopback, [owner], node, range(4, 8))


async def test_the_owner_is_asked_again_while_a_deaf_relay_still_holds_its_poll(loopback):
    relay, owner, polls = await loopback.node("relay"), await loopback.owner(), []
    relay.swarm.pieces.look_up = lambda *_: hold(never)
    owner.swarm.pieces.look_up = lambda *asked: hold(partial(note, asked))

    async def note(asked):
        polls.append(asked)

    @asynccontextmanager
    async def hold(wait):
        yield await wait()

    swarm = (await loopback.node()).meets(relay.serve(), owner.serve()).swarm
    async with background(swarm.exchange.follow_head(swarm.peers.towards_owner)):
        await eventually(lambda: len(polls) >= 3)


async def test_a_poll_at_any_peer_is_given_up_once_the_head_has_come_another_way(loopback):
    deaf, other, polls = await loopback.node(), await loopback.node(), []

    async def hold(context, _):
        polls.append(context)
        await never()

    deaf.server._send = hold
    deaf.swarm.heads.offer(loopback.head(1))
    node = await loopback.node()
    swarm = node.swarm
    swarm.peers.add(deaf.record)
    async with background(swarm.exchange.overhear_head()):
        await eventually(lambda: polls)
        swarm.peers.drop(node.peer(deaf))
        node.meets(other).swarm.heads.offer(loopback.head(1))
        await spread(loopback, [other], node, [2])
