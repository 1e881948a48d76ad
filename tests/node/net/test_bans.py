import pytest
from msgspec.structs import replace

from node.errors import Unavailable
from node.net.peers import Peer
from node.protocol.ledger import Event, LedgerEntry
from node.protocol.pool import Invite
from node.roles.ledger_copy import LedgerCopy
from tests.support.network import head_record


async def probe(client, server):
    return await client.client.request(
        Peer(server.record), f"runs/{server.swarm.run.digest}/probe", 1 << 20
    )


async def test_a_ban_outlasts_its_place_in_the_head_until_it_is_pardoned(loopback):
    server, cheat = await loopback.node(), await loopback.node()
    swarm, tip = server.swarm, loopback.run.digest

    async def enter(number, event):
        entry = loopback.sign(LedgerEntry(number, tip, 0, (event,)))
        swarm.store.put(entry.raw)
        swarm.heads.offer(loopback.sign(replace(head_record(number), ledger=entry.digest)).raw)
        await LedgerCopy(
            loopback.folder, swarm.run, swarm.heads, swarm.blobs, swarm.bans
        ).catch_up()
        return entry.digest

    tip = await enter(0, Event("slashed", cheat.key.public))
    with pytest.raises(Unavailable, match="403 blocked"):
        await probe(cheat, server)
    await enter(1, Event("returned", cheat.key.public, pardoned=True))
    assert await probe(cheat, server)


async def test_an_invite_from_before_a_ban_that_the_head_no_longer_lists_has_expired(loopback):
    loopback.define(None, members_only=True)
    server, client = await loopback.node(), await loopback.node()
    server.swarm.heads.offer(loopback.sign(replace(head_record(1), invites_from=2)).raw)
    client.client.show_invite(loopback.sign(Invite(client.key.public, "0" * 64, (), False, 1)).raw)
    with pytest.raises(Unavailable, match="the invite has expired"):
        await probe(client, server)
    client.client.show_invite(loopback.sign(Invite(client.key.public, "0" * 64, (), False, 2)).raw)
    assert await probe(client, server)
