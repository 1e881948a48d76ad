"""Versions that share their weights, as those of a LoRA run do."""

import os

import pytest
from safetensors.torch import save

from node.transfer import integrity
from node.transfer.integrity import IntegrityCache
from tests.support.weights import checkpoint, weights, write_files

BASE = checkpoint(0)
SIZE = len(BASE["model.safetensors"])


def version(step):
    return BASE | {"adapter_model.safetensors": save({"a": weights(100 * step, 10_000)})}


def base_of(node, manifest):
    return node.swarm.store.folder(manifest.digest) / "model.safetensors"


async def publish_linked(owner, parent, step):
    files = {name: data for name, data in version(step).items() if name != "model.safetensors"}
    folder = write_files(owner.swarm.store.root.parent / "next", files)
    os.link(base_of(owner, parent), folder / "model.safetensors")
    manifest = await owner.publisher.add(folder, step)
    owner.publisher.announce()
    return manifest


@pytest.fixture
def hashed(monkeypatch):
    names, real = [], integrity.hash_file
    monkeypatch.setattr(integrity, "hash_file", lambda p: names.append(p.name) or real(p))
    return names


async def test_a_step_neither_writes_nor_hashes_the_base_nor_needs_room_for_it(loopback, hashed):
    owner, node = await loopback.owner(), await loopback.node(disk=SIZE * 11 // 10)
    manifest = await owner.publish(version(0), 0)
    assert await node.meets(owner).get(manifest) == version(0)
    first, received = base_of(node, manifest).stat(), node.client.received
    for step in range(1, 5):
        manifest = await publish_linked(owner, manifest, step)
        assert await node.meets(owner).get(manifest) == version(step)
        now = base_of(node, manifest).stat()
        assert (now.st_ino, now.st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    assert hashed.count("model.safetensors") == 2  # Once on each side.
    assert node.client.received - received < SIZE / 20

    await loopback.node(key=node.key, disk=SIZE * 11 // 10)
    assert hashed.count("model.safetensors") == 3


async def test_a_node_that_was_away_for_longer_than_deltas_are_kept_keeps_its_base(loopback):
    owner, node = await loopback.owner(), await loopback.node(disk=SIZE * 11 // 10)
    manifest = await owner.publish(version(0), 0)
    await node.meets(owner).get(manifest)
    received = node.client.received
    for step in range(1, 60):
        manifest = await publish_linked(owner, manifest, step)
        await owner.keep_up()
    assert await node.meets(owner).get(manifest) == version(59)
    assert node.client.received - received < SIZE / 10


async def test_a_damaged_base_is_fetched_again_and_never_passed_on(loopback):
    owner, node = await loopback.owner(), await loopback.node()
    first = await owner.publish(version(0), 0)
    second = await publish_linked(owner, first, 1)
    await node.meets(owner).get(second)
    with base_of(node, second).open("r+b") as file:
        file.seek(SIZE // 2)
        file.write(b"damage")
    third = await publish_linked(owner, second, 2)
    node.meets(owner)
    for step, manifest in ((2, third), (1, second)):
        assert await node.get(manifest) == version(step)


def test_a_file_is_hashed_again_after_an_hour_even_if_its_date_is_the_same(tmp_path):
    (path := tmp_path / "a").write_bytes(b"sound")
    digest, stat, now = integrity.hash_file(path), path.stat(), [0.0]
    checked = IntegrityCache(lambda: now[0])
    assert checked.holds(path, digest)
    path.write_bytes(b"wrong")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert checked.holds(path, digest)
    now[0] = 3601
    assert not checked.holds(path, digest)
