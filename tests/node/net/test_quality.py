"""The choice of a route on a virtual clock, and the table of peers that it chooses from."""

import asyncio

import pytest

from node.dht import entries
from node.dht.presence import Presence
from node.net.blocklist import Blocklist
from node.net.peers import MAX_PEERS, Peers
from node.protocol.envelope import Key
from node.runtime.concurrency import background, loop_time
from tests.support.network import node_record, virtually
from tests.support.waiting import eventually

RUN = "0" * 64
OWNER = Key()


def record(key, role="relay"):
    return key.sign(node_record(roles=(role,), runs=(RUN,)))


def peers_with(*records):
    peers = Peers("own", RUN, OWNER.public, Blocklist())
    assert all(map(peers.add, records))
    return peers


@pytest.mark.parametrize("delay", [None, 0.4, 0.0], ids=["deaf", "slow", "good"])
@virtually
async def test_untrusted_relays_cost_a_small_share_of_the_time_however_many_they_are(delay):
    peers = peers_with(record(OWNER, "trainer"), *(record(Key()) for _ in range(50)))
    routes = [peer.key for peer in peers.towards_owner()]
    rpcs = spared = 0
    while loop_time() < 300:
        first = peers.ranking.order(routes, "rpc", ventures=True)[0]
        if first != OWNER.public and delay is None:
            peers.ranking.missed(first, "rpc", 0.5)
            await asyncio.sleep(0.5)
        elif first != OWNER.public:
            peers.ranking.delivered(first, "rpc", delay)
            await asyncio.sleep(delay)
            spared += 1
        await asyncio.sleep(0.2)
        rpcs += 1
    assert rpcs * 0.2 / loop_time() > 0.94
    assert (spared == rpcs) == (delay == 0)


async def test_a_relay_cannot_make_up_for_one_kind_with_another_or_with_a_new_record():
    relay = Key()
    peers = peers_with(record(OWNER, "trainer"), record(relay))
    routes = [relay.public, OWNER.public]
    peers.ranking.missed(relay.public, "head")
    assert peers.ranking.order(routes, "rpc", ventures=True)[0] == OWNER.public
    peers.ranking.delivered(relay.public, "rpc")
    peers.add(relay.sign(node_record(2, roles=("relay",), runs=(RUN,))))
    assert peers.ranking.order(routes, "rpc", ventures=True)[0] == relay.public
    assert peers.ranking.order(routes, "head", ventures=True)[0] == OWNER.public


async def test_a_peers_speed_is_a_moving_average_that_heals():
    peers = peers_with(record(Key()), record(Key()))
    first, second = peers.ready()
    ranking = peers.ranking
    ranking.transferred(first.quality, 100_000, 100)
    ranking.transferred(first.quality, 200_000, 100)
    ranking.transferred(first.quality, 10, 1)
    peers.failed(first)
    assert ranking.speed(first.key) == pytest.approx(0.7 * 1300)
    for _ in range(30):
        ranking.transferred(second.quality, 100_000, 100)
    assert ranking.speed(first.key) == pytest.approx(1300)


async def test_a_flood_of_peers_neither_keeps_out_nor_pushes_out_a_named_relay():
    named = Key()
    peers = Peers("own", RUN, "owner", Blocklist(), lambda: (named.public,))
    for _ in range(MAX_PEERS):
        peers.add(record(Key()))
    assert peers.add(record(named))
    relay = peers.towards_owner()[-1]
    peers.failed(relay)
    assert not peers.add(record(Key()))
    assert relay.key == named.public
    assert peers.knows(relay)


async def test_a_named_relay_is_looked_up_although_no_list_in_the_dht_has_it(loopback):
    relay, node = await loopback.node("relay"), await loopback.node()

    class Dht:
        async def get(self, key, _):
            await asyncio.sleep(0)
            return relay.record.raw if key == entries.node_key(relay.key.public) else None

        async def providers(self, *_):
            return []

    swarm = node.swarm
    swarm.heads.offer(loopback.head(1, relays=(relay.key.public,)))
    presence = Presence(Dht(), swarm.run, node.key.public, swarm.heads, swarm.peers)
    async with background(presence.discover()):
        await eventually(lambda: relay.key.public in swarm.peers)
