"""A download beside a peer that misbehaves. The honest source appears once it has."""

import asyncio

import pytest
import zstandard
from aiohttp import web
from msgspec.structs import replace

from node.errors import Unavailable
from node.protocol.fields import digest_of
from tests.support.network import head_record
from tests.support.waiting import eventually, refused
from tests.support.weights import checkpoint

FILES = checkpoint(0)


async def corrupt(context, data):
    return web.Response(body=data[:-1] + bytes([data[-1] ^ 1]))


async def overflow(context, data):
    return web.Response(body=bytes(3 << 20))


async def bomb(context, data):
    plane = zstandard.compress(bytes(100 << 20))
    return web.Response(body=(len(plane).to_bytes(4, "little") + plane) * 2)


async def lie(context, data):
    raise web.HTTPNotFound


async def hang_up(context, data):
    response = web.StreamResponse(headers={"Content-Length": str(len(data))})
    await response.prepare(context.request)
    await response.write(data[:1000])
    context.request.transport.abort()
    return response


async def stall(context, data):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("fault", "dropped_as"),
    [
        (corrupt, "wrong-shard"),
        (overflow, "oversized"),
        (bomb, "oversized"),
        (lie, None),
        (hang_up, None),
        (stall, None),
    ],
)
async def test_the_download_ends_and_only_the_bad_shards_are_fetched_again(
    loopback, caplog, fault, dropped_as
):
    owner = await loopback.owner()
    manifest = await owner.publish(FILES, 0)
    bad = (await loopback.node()).meets(owner)
    await bad.get(manifest)
    good, faults, send = [], [], bad.server._send

    async def misbehave(context, data):
        if len(data) > 1e6 and good:
            faults.append(context)
            return await fault(context, data)
        if len(data) > 1e6:
            good.append(len(data))
        return await send(context, data)

    bad.server._send = misbehave
    node = (await loopback.node()).meets(bad)
    download = asyncio.create_task(node.get(manifest))
    await eventually(lambda: faults and node.swarm.store.lacking()[manifest.digest] < 5e6)
    if dropped_as:
        await eventually(lambda: len(node.swarm.peers) == 0)
        assert f"dropped peer {bad.key.public[:8]}: {dropped_as}" in caplog.text
    sent = owner.uploads.sent
    node.meets(owner)
    assert await download == FILES
    assert owner.uploads.sent - sent < manifest.body.size - good[0]
    assert len(node.meets(bad).swarm.peers) == (1 if dropped_as else 2)


async def test_a_stalled_peer_does_not_hold_up_a_manifest(loopback):
    owner = await loopback.owner()
    manifest = await owner.publish(FILES, 0)
    slow = await loopback.node("relay")
    slow.swarm.store.put(manifest.raw)
    slow.server._send = stall
    for _ in range(3):
        node = (await loopback.node()).meets(slow, owner)
        assert await node.swarm.blobs.manifest(manifest.digest) == manifest
        assert slow.key.public in node.swarm.peers  # It was not waited for until it timed out.


async def test_a_stalled_peer_is_waited_for_once_in_a_long_row_of_blobs(loopback):
    owner, slow, asked = await loopback.owner(), await loopback.node("relay"), []
    blobs = [bytes([number]) for number in range(30)]
    for blob in blobs:
        owner.swarm.store.put(blob)
        slow.swarm.store.put(blob)
    slow.server._send = lambda context, data: asked.append(data) or stall(context, data)
    node = (await loopback.node()).meets(slow, owner)
    assert [await node.swarm.blobs.get(digest_of(blob), 1) for blob in blobs] == blobs
    assert len(asked) == 1


async def test_an_older_head_is_ignored_after_a_restart_too(loopback):
    old, new = (loopback.sign(head_record(sequence)).raw for sequence in (1, 2))
    node = await loopback.node()
    assert [node.swarm.heads.offer(raw) for raw in (new, old)] == [True, False]
    restarted = await loopback.node(key=node.key)
    assert [restarted.swarm.heads.offer(raw) for raw in (old, new)] == [False, True]
    with refused("wrong-signer"):
        node.swarm.heads.offer(node.key.sign(head_record(3), node.swarm.run.digest).raw)


async def test_a_peer_that_replays_an_old_head_is_outvoted(loopback):
    replayer, honest = await loopback.node(), await loopback.node()
    replayer.swarm.heads.offer(loopback.sign(head_record(1)).raw)
    node = (await loopback.node()).meets(replayer, honest)
    honest.swarm.heads.offer(loopback.sign(head_record(2)).raw)
    await node.swarm.exchange.canvass()
    assert node.swarm.heads.sequence == 2


async def test_a_server_with_another_certificate_is_not_spoken_to(loopback):
    impostor = await loopback.node()
    impostor.record = impostor.key.sign(replace(impostor.record.body, certificate="ab" * 32))
    node = (await loopback.node()).meets(impostor)
    with pytest.raises(Unavailable, match="certificate is not the one in its record"):
        await node.swarm.client.ask(node.peer(impostor), "probe", 1 << 20)
