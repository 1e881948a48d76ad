"""From the owner's folder to another node's, over HTTPS."""

import asyncio
import itertools
import os

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save

from node.errors import NoRoom, Unavailable
from node.transfer import catalog, download, serve
from tests.support.network import RECIPE
from tests.support.waiting import eventually, refused
from tests.support.weights import checkpoint, weights, write_files

SMALL = 100_000


def disk_use(node):
    return sum(path.stat().st_size for path in node.swarm.store.root.rglob("*") if path.is_file())


@pytest.fixture
async def owner(loopback):
    return await loopback.owner()


async def test_the_next_step_costs_only_its_delta(loopback):
    owner = await loopback.owner(rate=20e6)  # Slow enough for packing to pay.
    first = await owner.publish(checkpoint(0), 0)
    node = (await loopback.node()).meets(owner)
    assert await node.get(first) == checkpoint(0)
    whole = node.client.received
    assert whole < 0.75 * first.body.size
    second = await owner.publish(checkpoint(1), 1)
    assert await node.meets(owner).get(second) == checkpoint(1)
    assert node.client.received - whole < second.body.size / 50


async def test_dtypes_ties_splits_and_new_shapes_come_through_byte_for_byte(loopback, owner):
    def version(step, rows, names):
        tensors = {
            "embed": weights(step, 1_500_000),
            "head": weights(step, 1_500_000),
            "half": weights(step, 1_200_001, torch.float16),
            "single": weights(step // 9, 600_000, torch.float32),
            "grown": weights(step, rows),
            "steps": torch.tensor([step]),
            "nothing": torch.empty(0),
        }
        parts = {
            f"{n}.safetensors": save({k: tensors[k] for k in part}) for n, part in enumerate(names)
        }
        return parts | {"empty.txt": b"", f"note-{step}.txt": b"x" * step}

    versions = [
        version(0, 10, [["embed", "head", "half"], ["single", "grown", "steps", "nothing"]]),
        version(1, 99, [["embed", "grown", "steps"], ["head", "single"], ["half", "nothing"]]),
    ]
    manifests = [
        await owner.publish(files, step) for step, files in enumerate([*versions, versions[0]])
    ]
    assert manifests[1].body.delta_size < manifests[1].body.size / 20
    node = (await loopback.node()).meets(owner)
    assert [await node.get(each) for each in manifests] == [*versions, versions[0]]


async def test_a_peer_serves_each_shard_before_it_has_them_all(loopback):
    owner = await loopback.owner(rate=4e6)
    files = checkpoint(0, 6_000_000)
    manifest = await owner.publish(files, 0)
    first = (await loopback.node()).meets(owner)
    await first.swarm.blobs.manifest(manifest.digest)
    second = (await loopback.node()).meets(first)
    downloads = asyncio.gather(first.get(manifest), second.get(manifest))
    await eventually(lambda: second.client.received > 1e6)
    assert first.swarm.store.models() == []
    assert await downloads == [files, files]


async def test_the_origin_sends_each_shard_about_once(loopback):
    owner = await loopback.owner(rate=30e6)
    files = {
        "model.safetensors": save({"noise": torch.randint(256, (50 << 20,), dtype=torch.uint8)})
    }
    manifest = await owner.publish(files, 0)
    nodes = [await loopback.node() for _ in range(4)]
    for node in [owner, *nodes]:
        node.meets(owner, *nodes)
    assert await asyncio.gather(*(node.get(manifest) for node in nodes)) == [files] * 4
    assert owner.uploads.sent < 1.6 * manifest.body.size


async def test_the_last_five_versions_stay_available_in_little_more_than_two_copies(
    loopback, owner
):
    manifests = []
    for step in range(45):
        manifests.append(await owner.publish(checkpoint(step, SMALL), step))
        assert owner.swarm.heads.current.snapshot.step <= max(0, step - 4)
        assert len(owner.swarm.store.models()) <= 2
    assert owner.swarm.heads.current.snapshot.step == 32
    assert not owner.swarm.store.has(manifests[1].digest)
    for step in range(40, 45):
        newcomer = (await loopback.node()).meets(owner)
        assert await newcomer.get(manifests[step]) == checkpoint(step, SMALL)


async def test_when_deltas_do_not_pay_a_newcomer_takes_the_newest_whole(loopback, owner):
    for step in range(8):
        files = {"a.safetensors": save({"a": torch.randint(256, (SMALL,), dtype=torch.uint8)})}
        manifest = await owner.publish(files, step)
    assert owner.swarm.heads.current.snapshot.step == 3
    node = (await loopback.node()).meets(owner)
    assert await node.get(manifest) == files
    assert node.client.received < 1.1 * SMALL


async def test_a_snapshot_download_that_outlasts_its_snapshot_still_ends(
    loopback, owner, monkeypatch
):
    monkeypatch.setattr(catalog, "_SPAN", 2)
    snapshot = await owner.publish(checkpoint(0, 6_000_000), 0)
    node = (await loopback.node()).meets(owner)
    resume, send = asyncio.Event(), owner.server._send

    async def held_back(visit, data):
        if len(data) > 1e6:
            await resume.wait()
        return await send(visit, data)

    owner.server._send = held_back
    download = asyncio.create_task(node.get(snapshot))
    await eventually(lambda: owner.uploads._open_size > 2e6)
    for step in range(1, 11):
        newest = await owner.publish(checkpoint(step, 6_000_000), step)
    assert node.meets(owner).swarm.heads.current.snapshot.step == 6
    resume.set()
    assert await download == checkpoint(0, 6_000_000)
    before = node.client.received
    assert await node.get(newest) == checkpoint(10, 6_000_000)
    assert node.client.received - before < newest.body.size / 5


async def test_a_version_in_use_stays_and_a_peers_hold_expires(owner, monkeypatch):
    monkeypatch.setattr(catalog, "_SPAN", 2)
    now = 0
    owner.swarm.catalog._clock = lambda: now
    store, hold = owner.swarm.store, owner.swarm.catalog.hold
    held, lapsing, used = [await owner.publish(checkpoint(n, SMALL), n) for n in range(3)]
    async with owner.checkpoints.use(used.digest):
        await owner.get(lapsing)
        hold(held.digest, "shards")
        hold(lapsing.digest, "shards")
        for step in range(3, 12):
            await owner.publish(checkpoint(step, SMALL), step)
        assert {held.digest, lapsing.digest, used.digest} <= set(store.models())
        now += catalog.HOLD_SECONDS + 1
        hold(held.digest, "shards")
        await owner.keep_up()
        assert {held.digest, lapsing.digest, used.digest} - set(store.models()) == {lapsing.digest}
    now += 13 * 3600
    hold(held.digest, "shards")
    await owner.keep_up()
    assert not {held.digest, used.digest} & set(store.models())


async def test_a_restart_keeps_the_good_shards_and_mends_the_rest(loopback, owner):
    manifest = await owner.publish(checkpoint(0), 0)
    node = (await loopback.node()).meets(owner)
    await node.get(manifest)
    with (node.swarm.store.folder(manifest.digest) / "model.safetensors").open("r+b") as file:
        file.seek(1000)
        file.write(b"rot")
    restarted = (await loopback.node(key=node.key)).meets(owner)
    assert restarted.swarm.store.models() == []
    assert await restarted.get(manifest) == checkpoint(0)
    assert restarted.client.received < 2 << 20


async def test_damage_under_a_running_node_is_found_before_it_is_used(loopback, owner):
    first = await owner.publish(checkpoint(0, SMALL), 0)
    node = (await loopback.node()).meets(owner)
    await node.get(first)
    (node.swarm.store.folder(first.digest) / "config.json").write_bytes(b"[]")
    second = await owner.publish(checkpoint(1, SMALL), 1)
    assert await node.meets(owner).get(second) == checkpoint(1, SMALL)
    assert node.swarm.store.lacking()[first.digest] == 2


async def test_a_file_that_does_not_match_its_hash_never_becomes_a_model(loopback, owner):
    good = (await owner.publish(checkpoint(0, SMALL), 0)).body
    bad = loopback.sign(
        replace(good, files=(replace(good.files[0], sha256="0" * 64), good.files[1]))
    )
    owner.swarm.store.put(bad.raw)
    owner.swarm.catalog.manifests[bad.digest] = bad
    owner.publisher.versions = [bad]
    owner.publisher.announce()
    node = (await loopback.node()).meets(owner)
    with refused("wrong-file"):
        await node.get(bad)
    assert os.listdir(node.swarm.store.root / "models") == []


async def test_a_manifest_must_hold_the_runs_config(loopback):
    loopback.define(RECIPE)
    owner = await loopback.owner()
    manifest = await owner.publish(checkpoint(0, SMALL), 0)
    with refused("wrong-model"):
        await (await loopback.node()).meets(owner).get(manifest)


async def test_the_disk_cap_holds_over_many_steps(loopback, owner):
    cap = int(2.9 * 2 * SMALL)
    node = await loopback.node(disk=cap)
    for step in range(40):
        manifest = await owner.publish(checkpoint(step, SMALL), step)
        assert await node.meets(owner).get(manifest) == checkpoint(step, SMALL)
        assert disk_use(node) <= cap
        await node.keep_up()
        assert disk_use(node) <= cap
    with pytest.raises(NoRoom, match=r"--max-disk allows 0\.0001"):
        await (await loopback.node(disk=SMALL)).meets(owner).get(manifest)


async def test_with_no_source_a_download_says_what_it_lacks(loopback, owner, monkeypatch):
    monkeypatch.setattr(download, "PATIENCE_SECONDS", 0.2)
    manifest = await owner.publish(checkpoint(0, SMALL), 0)
    node = (await loopback.node()).meets(owner)
    await node.swarm.blobs.manifest(manifest.digest)
    owner.serving.close()
    with pytest.raises(Unavailable, match="3 pieces of step 0 are missing"):
        await node.get(manifest)


async def test_what_a_store_offers_follows_each_arrival_loss_and_removal(loopback, owner):
    manifest = await owner.publish(checkpoint(0), 0)
    store, pieces = (await loopback.node()).swarm.store, manifest.body.pieces("shards")
    assert store.which("shards", ()) == 0  # As it is asked before the manifest is known.
    store.begin(manifest)
    for number, piece in enumerate(pieces):
        assert store.which("shards", pieces) == (1 << number) - 1
        store.write(manifest.digest, piece.digest, owner.swarm.store.get(piece.digest))
    store.finish(manifest.digest)
    everything = (1 << len(pieces)) - 1
    assert store.which("shards", pieces) == everything
    with (store.folder(manifest.digest) / manifest.body.files[0].name).open("r+b") as file:
        file.write(b"\xff")
    store.audit(manifest.digest)
    assert store.which("shards", pieces) == everything - 1
    store.retire([manifest.digest])
    assert store.which("shards", pieces) == 0


@pytest.mark.parametrize("peer_knew_it", [True, False])
async def test_a_late_joiner_does_not_wait_for_a_version_that_its_peers_have_dropped(
    loopback, owner, monkeypatch, peer_knew_it
):
    monkeypatch.setattr(download, "PATIENCE_SECONDS", 1e9)
    first = await owner.publish(checkpoint(0, 1000), 0)
    late, peer = [(await loopback.node()).meets(owner) for _ in range(2)]
    await late.swarm.blobs.manifest(first.digest)
    if peer_knew_it:
        await peer.swarm.blobs.manifest(first.digest)
    for step in range(1, 24):
        newest = await owner.publish(checkpoint(step, 1000), step)
    late.swarm.peers.offer(peer.meets(owner).record.raw)
    with pytest.raises(Unavailable, match="its peers no longer keep them"):
        await asyncio.wait_for(late.get(first), 60)
    assert await late.meets(owner).get(newest) == checkpoint(23, 1000)


async def test_a_snapshot_that_is_passed_before_it_was_built_is_not_waited_for(
    loopback, owner, monkeypatch
):
    monkeypatch.setattr(download, "PATIENCE_SECONDS", 1e9)
    monkeypatch.setattr(serve, "POLL_SECONDS", 1e9)
    await owner.publish(checkpoint(0, 1000), 0)
    steps = itertools.count(1)

    async def move_the_snapshot():
        before = owner.publisher.versions[0]
        while owner.publisher.versions[0] is before:
            step = next(steps)
            folder = write_files(owner.swarm.store.root.parent / "next", checkpoint(step, 1000))
            await owner.publisher.add(folder, step)
            await owner.checkpoints.prune()
        owner.publisher.announce()
        return owner.publisher.versions[0]

    skipped = await move_the_snapshot()
    late = (await loopback.node()).meets(owner)
    waiting = asyncio.create_task(late.get(skipped))
    await asyncio.sleep(0.5)
    assert not waiting.done()
    await move_the_snapshot()
    await owner.keep_up()
    with pytest.raises(Unavailable, match="its peers no longer keep them"):
        await asyncio.wait_for(waiting, 60)
