"""The address book, and whom a node may ask."""

from msgspec.structs import replace

from node.net.blocklist import Blocklist
from node.net.peers import MAX_PEERS, Peers
from node.protocol.envelope import Key
from tests.support.network import node_record

RUN = "0" * 64


def record(key=None, roles=(), behind_nat=False):
    body = node_record(roles=roles, runs=(RUN,))
    return (key or Key()).sign(replace(body, behind_nat=behind_nat))


async def test_a_flood_of_keys_behind_nat_pushes_out_no_peer_that_works_and_shuts_none_out():
    peers = Peers("own", RUN, "owner", Blocklist())
    working = [record(), record(behind_nat=True)]
    assert all(map(peers.add, working))
    for peer in peers.ready():
        peers.ranking.transferred(peer.quality, 100_000, 1)
    assert all(peers.add(record(behind_nat=True)) for _ in range(2 * MAX_PEERS))
    late = record()
    assert peers.add(late)
    assert len(peers) == MAX_PEERS
    assert all(each.signer in peers for each in (*working, late))


async def test_an_outbound_only_member_asks_no_worker_while_it_has_another_way():
    owner, relay, both, named = Key(), Key(), Key(), []
    peers = Peers("own", RUN, owner.public, Blocklist(), named_relays=lambda: named)
    peers.policy.keep_to_owner()

    def asked():
        return {peer.key for peer in peers.ready()}

    peers.add(record(roles=("inference",)))
    peers.add(record(relay, ("relay",)))
    peers.add(record(both, ("inference", "relay")))
    assert asked() == {relay.public, both.public}
    peers.add(record(owner, ("trainer",)))
    assert asked() == {relay.public, owner.public}
    named.append(both.public)
    assert asked() == {both.public, owner.public}


async def test_a_node_behind_nat_claims_to_pass_pieces_on_until_every_peer_has_failed():
    owner = Key()
    peers = Peers("own", RUN, owner.public, Blocklist())
    peers.own_reach = "punched"
    peers.add(record(owner))
    peers.succeeded(peers.owner()[0])
    assert peers.serves_behind_nat()
    other = record(behind_nat=True)
    peers.add(other)
    assert peers.serves_behind_nat()
    assert (peers.is_dialled(owner.public), peers.is_dialled(other.signer)) == (True, False)
    peers.failed(next(peer for peer in peers.ready() if peer.key == other.signer))
    assert not peers.serves_behind_nat()
    peers.add(record(behind_nat=True))
    assert peers.serves_behind_nat()
    peers.own_reach = "none"
    assert not peers.serves_behind_nat()


async def test_an_owners_tunnel_lasts_until_it_can_be_dialled_again():
    owner = Key()
    peers = Peers("own", RUN, owner.public, Blocklist())
    stale = record(owner)
    peers.add(stale)
    peers.tunnel_to_owner(print)
    behind_nat = record(owner, behind_nat=True).body
    for each in (stale.body, replace(behind_nat, sequence=2)):
        peers.add(owner.sign(each))
        assert peers.owner()[0].tunnel
    peers.add(owner.sign(replace(stale.body, sequence=3)))
    assert not peers.owner()[0].tunnel
