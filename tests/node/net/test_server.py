import asyncio
import base64

import pytest
from msgspec.structs import replace

from node.errors import Busy, Unavailable, UserError
from node.net.blocklist import Blocklist
from node.net.limits import ADDRESS_RATE, KEY_RATE, Guard
from node.net.peers import Peer
from node.net.uploads import Uploads
from node.protocol.envelope import Key
from node.protocol.peer import Pass
from node.protocol.pool import Invite
from node.runtime.concurrency import loop_time
from tests.support.network import virtually
from tests.support.waiting import refused
from tests.support.weights import checkpoint

CERTIFICATE = "ab" * 32


def header(key, certificate=CERTIFICATE):
    return "Pass " + base64.b64encode(key.sign(Pass(certificate)).raw).decode()


def admitted(guard, requests):
    count = 0
    with refused("rate-limit"):
        for address, authorization in requests:
            guard.admit(address, authorization, "owner", ())
            count += 1
    return count


def test_a_key_is_limited_across_addresses_and_an_address_across_keys():
    now = 0.0
    guard = Guard(CERTIFICATE, Blocklist(), lambda: now)
    one, many = header(Key()), [header(Key()) for _ in range(10)]
    spread = [(f"192.0.2.{n % 200}", one) for n in range(9999)]
    assert admitted(guard, spread) == pytest.approx(2 * KEY_RATE, abs=1)
    one_network = [(f"2001:db8::{n:x}", many[n % 10]) for n in range(9999)]
    assert admitted(guard, one_network) == pytest.approx(2 * ADDRESS_RATE, abs=1)
    now += 1
    assert admitted(guard, spread) == pytest.approx(KEY_RATE, abs=1)


def test_a_pass_is_good_for_one_server_only():
    guard = Guard(CERTIFICATE, Blocklist())
    for authorization, reason in [
        ("", "no-pass"),
        ("Pass é", "malformed"),
        (header(Key(), "cd" * 32), "forged"),
    ]:
        with refused(reason):
            guard.admit("192.0.2.1", authorization, "owner", ())


async def probe(client, server):
    """From a fresh record, so that an earlier refusal does not have the peer resting."""
    client.swarm.peers._peers.clear()
    return len(await client.swarm.client.ask(client.meets(server).peer(server), "probe", 1 << 20))


async def test_blocked_and_banned_peers_are_neither_served_nor_asked(loopback):
    shunned, other = await loopback.node(), await loopback.node()
    by_key = await loopback.node(block=[shunned.key.public])
    by_address = await loopback.node(block=["127.0.0.0/8"])
    owner = await loopback.owner()
    await owner.publish(checkpoint(0, 100), 0)
    owner.publisher.announce(banned=(shunned.key.public,))
    for server in (by_key, by_address, owner):
        with pytest.raises(Unavailable, match="403 blocked"):
            await probe(shunned, server)
    assert await probe(other, by_key) == await probe(other, owner) == 65536
    assert len(by_key.meets(shunned, other).swarm.peers) == 1
    with pytest.raises(UserError, match="--block takes a key"):
        Blocklist(["somebody"])


async def test_a_run_for_members_is_served_only_on_the_owners_invite_to_that_key(loopback):
    loopback.define(None, members_only=True)
    server, client = await loopback.node(), await loopback.node()
    invite = Invite(client.key.public, "0" * 64, (), False)
    another = Invite(server.key.public, "0" * 64, (), False)
    for raw in (
        None,
        loopback.sign(another).raw,
        client.key.sign(invite, client.swarm.run.digest).raw,
    ):
        client.client.show_invite(raw)
        with pytest.raises(Unavailable, match=r"not-invited|wrong-signer"):
            await probe(client, server)
    client.client.show_invite(loopback.sign(invite).raw)
    assert await probe(client, server) == 65536


async def test_an_oversized_or_forged_node_record_is_refused_and_the_server_carries_on(loopback):
    server, client = await loopback.node(), await loopback.node()
    raw = client.record.raw
    for body, reason in [
        (bytes(5000), "413 oversized"),
        (raw[:-1] + bytes([raw[-1] ^ 1]), "forged"),
    ]:
        client.swarm.peers._peers.clear()
        with pytest.raises(Unavailable, match=reason):
            await client.swarm.client.ask(client.meets(server).peer(server), "peers", 1 << 20, body)
    assert (len(server.swarm.peers), await probe(client, server)) == (0, 65536)


@virtually
async def test_the_upload_cap_spaces_out_everything_that_is_sent():
    capped, sent = Uploads(rate=1e6), 0
    for _ in range(3):
        async for chunk in capped.paced(bytes(2_000_000)):
            assert sent == pytest.approx(loop_time() * 1e6)
            sent += len(chunk)
    assert sent == 6_000_000


async def test_one_key_cannot_take_the_whole_uplink():
    capped = Uploads(rate=1e6)
    slots = [capped.slot("greedy", "a", 1 << 20) for _ in range(4)]
    for slot in slots:
        slot.__enter__()
    with pytest.raises(Busy, match="your requests"), capped.slot("greedy", "b", 1):
        pass
    with capped.slot("other", "b", 2 << 20), pytest.raises(Busy, match="uplink is full"):
        capped.slot("third", "c", 2 << 20).__enter__()
    for slot in slots:
        slot.__exit__(None, None, None)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433"])
async def test_a_private_address_is_dialled_only_by_a_node_that_has_met_no_public_peer(
    loopback, host
):
    node, other = await loopback.node(), await loopback.node()
    peer = Peer(other.key.sign(replace(other.record.body, hosts=(host,))))
    assert await node.swarm.client.ask(peer, "probe", 1 << 16)
    node.scope.met("203.0.113.7")
    with pytest.raises(Unavailable, match="no address that may be dialled"):
        await node.swarm.client.ask(peer, "probe", 1 << 16)


async def test_a_request_to_a_failing_peer_ends_as_soon_as_it_has_a_new_record(loopback):
    owner = await loopback.owner()
    swarm = (await loopback.node()).meets(owner).swarm
    (peer,) = swarm.peers.ready()
    held = asyncio.create_task(swarm.client.ask(peer, "head?after=9", 1000, wait=15))
    await asyncio.sleep(0.1)
    swarm.peers.failed(peer)
    swarm.peers.add(owner.key.sign(replace(owner.record.body, sequence=2)))
    with pytest.raises(Unavailable, match="it has a new address"):
        await held
