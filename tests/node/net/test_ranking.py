"""The choice of a route on a virtual clock, and the table of peers that it chooses from."""

import asyncio

import pytest

from node.dht import entries
from node.dht.presence import Presence
from node.net.blocklist import Blocklist
from node.net.peers import MAX_PEERS, Peers
from node.net.ranking import Ranking
from node.protocol.envelope import Key
from node.runtime.concurrency import background
from tests.support.network import node_record
from tests.support.waiting import eventually

RUN = "0" * 64


def record(key, role="relay"):
    return key.sign(node_record(roles=(role,), runs=(RUN,)))


@pytest.mark.parametrize("delay", [None, 0.4, 0.0], ids=["deaf", "slow", "good"])
def test_volunteers_cost_a_small_share_of_the_time_however_many_they_are(delay):
    now, owner, calls, spared = 0.0, Key(), 0, 0
    peers = Peers("own", RUN, owner.public, Blocklist())
    for each in (record(owner, "trainer"), *(record(Key()) for _ in range(50))):
        peers.add(each)
    ranking, routes = Ranking(peers, lambda: now), peers.towards_owner()
    while now < 300:
        first, lost = ranking.order(routes, "call", ventures=True)[0].key, 0.0
        if first != owner.public and delay is None:
            ranking.missed(first, "call", lost := 0.5)
        elif first != owner.public:
            ranking.delivered(first, "call", lost := delay)
            spared += 1
        now, calls = now + 0.2 + lost, calls + 1
    assert calls * 0.2 / now > 0.94
    assert (spared == calls) == (delay == 0)


def test_a_flood_of_peers_neither_keeps_out_nor_pushes_out_a_named_relay():
    named = Key()
    peers = Peers("own", RUN, "owner", Blocklist(), lambda: 0, lambda: (named.public,))
    for _ in range(MAX_PEERS):
        peers.add(record(Key()))
    assert peers.add(record(named))
    peers.failed(relay := peers.towards_owner()[-1])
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
